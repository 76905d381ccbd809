from pipetune.backends.xla.kernels import count_kernels

HLO = """HloModule update, is_scheduled=true

%fused (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %twice = f32[8]{0} add(%p, %p)
}

%body (carried: (f32[8])) -> (f32[8]) {
  %x = f32[8]{0} get-tuple-element(%carried), index=0
  %y = f32[8]{0} fusion(%x), kind=kLoop, calls=%fused
  %z = (f32[8]{0}, s8[64]{0}) custom-call(%y), custom_call_target="__cublas$gemm"
  ROOT %result = (f32[8]{0}) tuple(%z)
}

%condition (carried: (f32[8])) -> pred[] {
  ROOT %goes_on = pred[] constant(true)
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %known = (f32[8]{0}) while(%x), condition=%condition, body=%body, backend_config={"known_trip_count":{"n":"10"}}
  %open = (f32[8]{0}) while(%known), condition=%condition, body=%body
  %start = f32[8]{0} all-reduce-start(%open), to_apply=%fused
  %done = f32[8]{0} all-reduce-done(%start)
  ROOT %view = f32[2,4]{1,0} bitcast(%done)
}
"""


def test_loops_count_for_each_trip_and_fusions_and_collectives_once():
    assert count_kernels(HLO, open_trips=3) == 10 * 2 + 3 * 2 + 1
