"""What `export --int8` checks, and how it finds the matrices that must stay in float32."""
