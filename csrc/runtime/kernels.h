// The kernels that trtcore has. They are PTX, which the driver compiles, so that building needs no CUDA toolkit.
#pragma once

#include <cstddef>

namespace trtcore::runtime::cuda {

inline constexpr std::size_t kBytesPerCopyThread = 16;
// In the copy, a thread moves its bytes at once if both addresses and the end of its share are aligned, and else one by
// one. `cuda::spoil_if_refused` describes the other.
inline constexpr const char* kKernels = R"(
.version 6.3
.target sm_75
.address_size 64
.visible .entry trtcore_copy(.param .u64 destination, .param .u64 source, .param .u64 bytes) {
  .reg .b64 to, from, at, end, spare;
  .reg .b32 a, b, c, d;
  .reg .pred yes;
  ld.param.u64 to, [destination];
  ld.param.u64 from, [source];
  ld.param.u64 end, [bytes];
  mov.u32 a, %ctaid.x;
  mov.u32 b, %ntid.x;
  mov.u32 c, %tid.x;
  cvt.u64.u32 at, c;
  mad.wide.u32 at, a, b, at;
  shl.b64 at, at, 4;
  add.u64 spare, at, 16;
  min.u64 end, end, spare;
  setp.ge.u64 yes, at, end;
  @yes ret;
  or.b64 spare, to, from;
  or.b64 spare, spare, end;
  and.b64 spare, spare, 15;
  add.u64 end, from, end;
  add.u64 from, from, at;
  add.u64 to, to, at;
  setp.ne.u64 yes, spare, 0;
  @yes bra bytewise;
  ld.global.v4.b32 {a, b, c, d}, [from];
  st.global.v4.b32 [to], {a, b, c, d};
  ret;
bytewise:
  ld.global.u8 a, [from];
  st.global.u8 [to], a;
  add.u64 from, from, 1;
  add.u64 to, to, 1;
  setp.lt.u64 yes, from, end;
  @yes bra bytewise;
  ret;
}
.visible .entry trtcore_spoil(.param .u64 flag, .param .u64 note, .param .u64 destination, .param .u64 bytes) {
  .reg .b64 place, at, end, step;
  .reg .b32 code, a, b, c;
  .reg .pred yes;
  ld.param.u64 place, [flag];
  ld.global.s32 code, [place];
  setp.le.s32 yes, code, 0;
  @yes ret;
  mov.u32 a, %ctaid.x;
  mov.u32 b, %ntid.x;
  mov.u32 c, %tid.x;
  cvt.u64.u32 at, c;
  mad.wide.u32 at, a, b, at;
  mov.u32 a, %nctaid.x;
  mul.wide.u32 step, a, b;
  ld.param.u64 place, [note];
  setp.eq.u64 yes, at, 0;
  @yes st.global.s32 [place], code;
  ld.param.u64 place, [destination];
  ld.param.u64 end, [bytes];
  add.u64 at, place, at;
  add.u64 end, place, end;
  mov.u32 c, 255;
fill:
  setp.ge.u64 yes, at, end;
  @yes ret;
  st.global.u8 [at], c;
  add.u64 at, at, step;
  bra fill;
}
)";

}  // namespace trtcore::runtime::cuda
