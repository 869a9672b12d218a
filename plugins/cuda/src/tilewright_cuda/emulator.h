// Runs CUDA kernels on the CPU, with their text unchanged. Blocks run in turn, and each thread of one is a fiber.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define TW_ALIGNED(pointer, bytes) (emulator::status |= (size_t)(pointer) % (bytes) ? emulator::MISALIGNED : 0, pointer)

static struct { unsigned x, y, z; } threadIdx, blockIdx;

namespace emulator {

enum { STUCK = 1, MISALIGNED = 2, NO_MEMORY = 4 };
const unsigned MOST_THREADS = 1024;
const size_t STACK_BYTES = 512 << 10;

struct Fiber { jmp_buf resume; bool is_done; };
struct Meeting { unsigned arrived, round; };

static int status;
static unsigned threads, self, progress;
static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static Meeting block, warps[MOST_THREADS / 32];
static unsigned long long posted[MOST_THREADS][1];
static void (*run_thread)(void*);
static void* closure;

__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

__attribute__((noinline)) static void meet(Meeting& meeting, unsigned count) {
  const unsigned round = meeting.round;
  progress++;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (meeting.round == round) jump(fibers[self].resume, scheduler);
}

static void meet_warp() {
  const unsigned rest = threads - self / 32 * 32;
  meet(warps[self / 32], rest < 32 ? rest : 32);
}

static void fiber() {
  for (;;) {
    jump(fibers[self].resume, scheduler);
    run_thread(closure);
    fibers[self].is_done = true;
    progress++;
  }
}

// A ucontext only starts each fiber. Switching by it would cost a system call every time.
__attribute__((noinline)) static void start_fiber(char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Every other block runs its threads backwards, so that a missing barrier has two chances to show.
static void run_block(const unsigned* size, bool waits, bool backwards) {
  for (unsigned n = 0; n < threads; n++) fibers[n].is_done = false;
  for (unsigned left = threads; left && !(status & STUCK);) {
    const unsigned before = progress;
    for (unsigned n = 0; n < threads; n++) {
      self = backwards ? threads - 1 - n : n;
      if (fibers[self].is_done) continue;
      threadIdx = {self % size[0], self / size[0] % size[1], self / size[0] / size[1]};
      if (waits) jump(scheduler, fibers[self].resume);
      else run_thread(closure);
      left -= !waits || fibers[self].is_done;
    }
    if (left && progress == before) status |= STUCK;
  }
}

// `sizes` has the grid's three, then the block's.
__attribute__((noinline)) static void run_grid(const unsigned* sizes, bool waits) {
  threads = sizes[3] * sizes[4] * sizes[5];
  const size_t bytes = waits ? threads * STACK_BYTES : 1;
  char* stacks = (char*)mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) {
    status = NO_MEMORY;
    return;
  }
  block = {};
  memset(warps, 0, sizeof warps);
  for (self = 0; waits && self < threads; self++) start_fiber(stacks + self * STACK_BYTES);
  for (blockIdx.z = 0; blockIdx.z < sizes[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < sizes[1]; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < sizes[0]; blockIdx.x++) run_block(sizes + 3, waits, blockIdx.x % 2);
  munmap(stacks, bytes);
}

template <class T> static T unpack(const char* packed, size_t& offset) {
  T value;
  offset = (offset + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
  memcpy(&value, packed + offset - sizeof(T), sizeof(T));
  return value;
}

// A constructor, because only braces evaluate its arguments in order.
struct Launch {
  template <class Kernel, class... Arguments>
  Launch(Kernel kernel, const unsigned* sizes, bool waits, Arguments... arguments) {
    auto call = [&] { kernel(arguments...); };
    closure = &call;
    run_thread = [](void* what) { (*(decltype(call)*)what)(); };
    run_grid(sizes, waits);
  }
};

template <class... Parameters>
static int launch(void (*kernel)(Parameters...), bool waits, const unsigned* sizes, const char* packed) {
  size_t offset = 0;
  status = 0;
  Launch{kernel, sizes, waits, unpack<Parameters>(packed, offset)...};
  return status;
}

}  // namespace emulator

static void __syncthreads() { emulator::meet(emulator::block, emulator::threads); }

template <class T> __attribute__((noinline)) static T __shfl_sync(unsigned, T value, unsigned lane, unsigned width) {
  using namespace emulator;
  memcpy(posted[self], &value, sizeof value);
  meet_warp();
  memcpy(&value, posted[self / width * width + lane % width], sizeof value);
  meet_warp();
  return value;
}

static int atomicCAS(int* at, int expected, int value) { return __sync_val_compare_and_swap(at, expected, value); }

static inline float __fmul_rn(float a, float b) { return a * b; }
static inline double __dmul_rn(double a, double b) { return a * b; }

static inline int __dp4a(int a, int b, int sum) {
  unsigned total = sum;
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}

static inline float tw_from_half(unsigned short bits) {
  const unsigned moved = (bits & 0x7fffu) << 13;
  float x;
  memcpy(&x, &moved, sizeof x);
  x = (bits & 0x7c00) != 0x7c00 ? x * 0x1p112f : bits & 0x3ff ? NAN : INFINITY;
  return bits & 0x8000 ? -x : x;
}

__attribute__((noinline)) static unsigned short tw_to_half(float x) {
  const unsigned short sign = signbit(x) ? 0x8000 : 0;
  if (!(fabsf(x) < 65520)) return sign | (x == x ? 0x7c00 : 0x7e00);
  const int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
  return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent)));
}

// The fragments are as PTX lays them out. Lane 4g + t has, in each of its words, the elements 2t and 2t + 1 of eight:
// of A's rows g and g + 8, and then of their next eight; and of B's column g. Its sums are in the columns 2t and 2t + 1.
__attribute__((noinline)) static void tw_mma(float** sums, const unsigned* a, const unsigned* b, int eights) {
  using namespace emulator;
  static struct { float a[16][16], b[8][16]; } tiles[MOST_THREADS / 32][2];
  auto& tile = tiles[self / 32][warps[self / 32].round % 2];  // A lane that is ahead fills the other.
  const int g = self % 32 / 4, t = self % 4;
  for (int eight = 0; eight < eights; eight++)
    for (int n = 0; n < 2; n++) {
      const int k = 8 * eight + 2 * t + n;
      tile.a[g][k] = tw_from_half(a[2 * eight] >> 16 * n);
      tile.a[g + 8][k] = tw_from_half(a[2 * eight + 1] >> 16 * n);
      tile.b[g][k] = tw_from_half(b[eight] >> 16 * n);
    }
  meet_warp();
  float c0 = *sums[0], c1 = *sums[1], c2 = *sums[2], c3 = *sums[3];
  for (int k = 0; k < 8 * eights; k++) {
    c0 += tile.a[g][k] * tile.b[2 * t][k];
    c1 += tile.a[g][k] * tile.b[2 * t + 1][k];
    c2 += tile.a[g + 8][k] * tile.b[2 * t][k];
    c3 += tile.a[g + 8][k] * tile.b[2 * t + 1][k];
  }
  *sums[0] = c0, *sums[1] = c1, *sums[2] = c2, *sums[3] = c3;
}

static void tw_mma_m16n8k8(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1, unsigned b0) {
  float* sums[] = {&c0, &c1, &c2, &c3};
  const unsigned a[] = {a0, a1};
  tw_mma(sums, a, &b0, 1);
}

static void tw_mma_m16n8k16(float& c0, float& c1, float& c2, float& c3,
                            unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  float* sums[] = {&c0, &c1, &c2, &c3};
  const unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  tw_mma(sums, a, b, 2);
}
