#!/bin/sh
# Builds an aarch64 Python environment in folder $1. Its bin/python runs natively on aarch64, and elsewhere under QEMU.
# Nothing is installed outside the folder, and neither root nor binfmt_misc is needed.
# $2 is the Python of the usual environment, whose pip fetches the wheels.
set -eu
folder=$(realpath -m "$1")
host_python=$2
here=$(dirname "$(realpath "$0")")

# Runs pip on the wheels that the tests need, at the project's versions.
install_wheels() {
    python=$1
    shift
    "$python" -m pip install --quiet --only-binary :all: --requirement "$here/requirements.txt" \
        --constraint "$here/../../requirements.txt" --constraint "$here/../../requirements-test.txt" "$@"
}

# Unpacks the packages named after $1, an architecture, with all that they depend on, into the folder of that name.
# apt gets lists and a package database of its own, in which nothing is installed.
unpack_packages() {
    architecture=$1
    shift
    apt=$folder/apt
    mkdir -p "$apt/lists/partial" "$apt/archives/partial"
    touch "$apt/status"
    cat > "$apt/config" <<END
APT::Architecture "$architecture";
#clear APT::Architectures;
APT::Architectures { "$architecture"; };
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::Cache "$apt";
Dir::State "$apt";
Dir::State::status "$apt/status";
END
    apt-get -qq --config-file "$apt/config" update
    apt-get -qq --config-file "$apt/config" install --download-only "$@"
    for package in "$apt"/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder/$architecture"
    done
    rm -r "$apt"
}

case $(uname -m) in
    aarch64 | arm64)
        "$host_python" -m venv --clear "$folder"
        install_wheels "$folder/bin/python"
        exit
        ;;
esac

if ! command -v apt-get >/dev/null; then
    echo "The ARM tests need an aarch64 machine, or Debian 12 or later, whose packages supply QEMU and Python." >&2
    exit 2
fi

mkdir -p "$folder/bin"
host=$(dpkg --print-architecture)
root=$folder/arm64
rm -rf "${folder:?}/$host" "$root" "$folder/lib"
unpack_packages "$host" qemu-user-static
unpack_packages arm64 python3 libstdc++6
qemu=$folder/$host/usr/bin/qemu-aarch64-static
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"  # Debian 13 keeps all libraries under /usr

# LLVM reads the CPU's name and features from /proc/cpuinfo, where QEMU before 8.2 shows the host's.
# QEMU looks for every file under the guest's root first, so this one takes its place.
mkdir -p "$root/proc"
cp "$here/cpuinfo" "$root/proc/cpuinfo"

# The script passes itself as the program's name. It so becomes sys.executable, and child processes are emulated too.
# SVE, SME and the standard pointer authentication are very slow to emulate, and the kernels use none of them.
cat > "$folder/bin/python" <<END
#!/bin/sh
exec "$qemu" -cpu max,sve=off,sme=off,pauth-impdef=on -L "$root" -0 "$folder/bin/python" "$root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"
printf 'home = %s\ninclude-system-site-packages = false\n' "$root/usr/bin" > "$folder/pyvenv.cfg"

# A wheel's tag names the oldest glibc that it runs on.
version=$("$folder/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
glibc=$("$folder/bin/python" -c 'import platform; print(platform.libc_ver()[1].split(".")[1])')
platforms="--platform manylinux2014_aarch64 $(seq -f '--platform manylinux_2_%g_aarch64' 17 "$glibc")"
# shellcheck disable=SC2086
install_wheels "$host_python" $platforms --python-version "$version" --target "$folder/lib/python$version/site-packages"
