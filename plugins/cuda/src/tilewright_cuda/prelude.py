"""The text that precedes the kernels. All its PTX is in `ON_THE_GPU`, which the emulator replaces."""

ALIGNMENT = 16
"""Kernels take every buffer to start at a multiple of this."""

ON_THE_GPU = """\
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define TW_ALIGNED(pointer, bytes) (pointer)

__device__ inline float tw_from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short tw_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

__device__ inline void tw_mma_m16n8k8(float& c0, float& c1, float& c2, float& c3,
                                      unsigned a0, unsigned a1, unsigned b0) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(b0));
}

#if __CUDA_ARCH__ >= 800
__device__ inline void tw_mma_m16n8k16(float& c0, float& c1, float& c2, float& c3,
                                       unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif
"""

PRELUDE = """\
template <class T, int N, bool = (sizeof(T) < 4 && sizeof(T) * N >= 4)>
union alignas(sizeof(T) * N) tw_vector { T v[N]; };
// Its words have a vector of narrow elements moved whole, and not taken apart and put together again.
template <class T, int N>
union alignas(sizeof(T) * N) tw_vector<T, N, true> { T v[N]; unsigned words[sizeof(T) * N / 4]; };

template <class V, class T> __device__ inline V tw_load(const T* at) {
  return *(const V*)TW_ALIGNED(at, sizeof(V));
}

template <class V, class T> __device__ inline void tw_store(T* at, V value) {
  *(V*)TW_ALIGNED(at, sizeof(V)) = value;
}

template <class To, class From> __device__ inline To tw_bitcast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}
"""
