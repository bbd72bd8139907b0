// The kernels that trtcore has. They are PTX, which the driver compiles, so that building needs no CUDA toolkit.
#pragma once

#include <cstddef>

namespace trtcore::runtime::cuda {

inline constexpr std::size_t kBytesPerCopyThread = 16;
inline constexpr unsigned kCopyThreadsPerBlock = 256;
// The first carries out a `cuda::Copy`. Each thread has a share of one row, which it moves in the widest pieces for
// which both addresses and the end of the share are aligned. `cuda::spoil_if_refused` describes the second, and
// the third clears a byte in each thread.
inline constexpr const char* kKernels = R"(
.version 6.3
.target sm_50
.address_size 64
.visible .entry trtcore_copy(.param .align 8 .b8 copy[208], .param .u64 threads) {
  .reg .b64 to, from, at, end, spare, left, axis, row, size, index;
  .reg .b32 a, b, c, d;
  .reg .pred yes, one, two, four;
  mov.u32 a, %ctaid.x;
  mov.u32 b, %ntid.x;
  mov.u32 c, %tid.x;
  cvt.u64.u32 at, c;
  mad.wide.u32 at, a, b, at;
  ld.param.u64 spare, [threads];
  setp.ge.u64 yes, at, spare;
  @yes ret;
  ld.param.u64 to, [copy];
  ld.param.u64 from, [copy+8];
  ld.param.u64 end, [copy+16];
  ld.param.u32 a, [copy+24];
  ld.param.u64 left, [copy+32];
  setp.eq.u64 yes, from, 0;
  @yes st.global.u32 [to], a;
  @yes ret;
  setp.eq.u64 yes, left, 0;
  @yes bra in_row;
  add.u64 size, end, 15;
  shr.u64 size, size, 4;
  div.u64 row, at, size;
  rem.u64 at, at, size;
  mov.u64 axis, copy;
next_axis:
  ld.param.u64 size, [axis+40];
  rem.u64 index, row, size;
  div.u64 row, row, size;
  ld.param.u64 spare, [axis+48];
  mad.lo.u64 to, index, spare, to;
  ld.param.u64 spare, [axis+56];
  mad.lo.u64 from, index, spare, from;
  add.u64 axis, axis, 24;
  sub.u64 left, left, 1;
  setp.ne.u64 yes, left, 0;
  @yes bra next_axis;
in_row:
  shl.b64 at, at, 4;
  add.u64 spare, at, 16;
  min.u64 end, end, spare;
  or.b64 spare, to, from;
  or.b64 spare, spare, end;
  add.u64 end, from, end;
  add.u64 from, from, at;
  add.u64 to, to, at;
  and.b64 size, spare, 15;
  setp.ne.u64 yes, size, 0;
  @yes bra in_pieces;
  ld.global.v4.b32 {a, b, c, d}, [from];
  st.global.v4.b32 [to], {a, b, c, d};
  ret;
in_pieces:
  or.b64 spare, spare, 4;
  neg.s64 size, spare;
  and.b64 size, size, spare;
  setp.eq.u64 one, size, 1;
  setp.eq.u64 two, size, 2;
  setp.eq.u64 four, size, 4;
next_piece:
  @one ld.global.u8 a, [from];
  @two ld.global.u16 a, [from];
  @four ld.global.u32 a, [from];
  @one st.global.u8 [to], a;
  @two st.global.u16 [to], a;
  @four st.global.u32 [to], a;
  add.u64 from, from, size;
  add.u64 to, to, size;
  setp.lt.u64 yes, from, end;
  @yes bra next_piece;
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
.visible .entry trtcore_clear(.param .u64 destination, .param .u64 bytes) {
  .reg .b64 to, at, end;
  .reg .b32 a, b, c;
  .reg .pred yes;
  mov.u32 a, %ctaid.x;
  mov.u32 b, %ntid.x;
  mov.u32 c, %tid.x;
  cvt.u64.u32 at, c;
  mad.wide.u32 at, a, b, at;
  ld.param.u64 to, [destination];
  ld.param.u64 end, [bytes];
  add.u64 to, to, at;
  setp.lt.u64 yes, at, end;
  mov.u32 a, 0;
  @yes st.global.u8 [to], a;
}
)";

}  // namespace trtcore::runtime::cuda
