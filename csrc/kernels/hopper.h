// Hopper's barriers, copy engine and clusters of blocks.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// CUtensorMap, which describes a matrix to the copy engine.
struct alignas(64) MatrixMap {
  unsigned char opaque[128];
};

#if __CUDA_ARCH__ == 900
TRTCORE_INLINE unsigned address_of(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

// The address of the same place in another block of the cluster.
TRTCORE_INLINE unsigned address_in(int block, const void* shared) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(block));
  return address;
}

TRTCORE_INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Shows the copy engine what this thread has written to shared memory.
TRTCORE_INLINE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  TRTCORE_INLINE void start(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(count) : "memory");
  }
  TRTCORE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  TRTCORE_INLINE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  TRTCORE_INLINE void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            address_of(this)),
        "r"(parity)
        : "memory");
  }

  unsigned long long state;
};

// The copy engine reads zeros past the edges of a matrix, and writes nothing there.
TRTCORE_INLINE void load_box(void* box, const MatrixMap& map, int row, int column, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          address_of(box)),
      "l"(&map), "r"(column), "r"(row), "r"(address_of(&loaded))
      : "memory");
}

TRTCORE_INLINE void store_box(const void* box, const MatrixMap& map, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(address_of(box)),
               "l"(&map), "r"(column), "r"(row)
               : "memory");
}

// `to` and `arrived` name places of that block.
template <class T>
TRTCORE_INLINE void send(int block, const T& from, T& to, Barrier& arrived) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in(block, &to)),
               "r"(address_of(&from)), "n"(sizeof(T)), "r"(address_in(block, &arrived))
               : "memory");
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
