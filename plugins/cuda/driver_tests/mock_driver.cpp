// A libcuda.so.1 with two cards, whose kernels run on the emulator. It is strict where the real one is: calls need a
// current context, copies and launches wait in their stream until something synchronises, and async copies need pinned
// memory. Every other function that pycuda names is added as a stub that fails.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

enum { OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, INVALID_IMAGE = 200, NO_CONTEXT = 201, NOT_FOUND = 500, CAPTURING = 900 };
using Work = std::vector<std::function<void()>>;
struct Stream { Work queued, captured; bool is_capturing; };
struct Block { size_t size; long card; };

static const size_t MEMORY = 1 << 30;
static std::recursive_mutex mutex;
static thread_local std::vector<long> contexts;
static std::map<char*, Block> device, pinned;
static std::map<Stream*, bool> streams;
static std::map<std::string, long> counts;
static void* kernels;
static long clock_ms;

#define CALL std::lock_guard<std::recursive_mutex> lock(mutex); counts[__func__]++
#define IN_CONTEXT CALL; if (contexts.empty()) return counts["no context"]++, NO_CONTEXT

static Block* holder(std::map<char*, Block>& blocks, const void* at, size_t size) {
  auto found = blocks.upper_bound((char*)at);
  if (found == blocks.begin()) return nullptr;
  --found;
  return (char*)at + size <= found->first + found->second.size ? &found->second : nullptr;
}

static size_t in_use() {
  size_t total = 0;
  for (auto& block : device) total += block.second.size;
  return total;
}

static int queue(Stream* stream, std::function<void()> work) {
  if (!streams.count(stream)) return INVALID_VALUE;
  (stream->is_capturing ? stream->captured : stream->queued).push_back(work);
  return OK;
}

static int drain(Stream* stream) {
  if (stream->is_capturing) return CAPTURING;
  for (auto& work : stream->queued) work();
  stream->queued.clear();
  return OK;
}

static int copy(void* to, bool is_there, const void* from, bool comes_from_there, size_t size, Stream* stream) {
  if (!holder(is_there ? device : pinned, to, size) || !holder(comes_from_there ? device : pinned, from, size))
    return INVALID_VALUE;
  counts["bytes copied"] += size;
  return queue(stream, [=] { memcpy(to, from, size); });
}

extern "C" {

void mock_use(const char* library) { kernels = dlopen(library, RTLD_NOW); }
long mock_count(const char* name) { return counts[name]; }
long mock_bytes() { return in_use(); }
long mock_depth() { return contexts.size(); }

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuGetErrorString(int code, const char** text) { return *text = code == NO_MEMORY ? "out of memory" : "mock error", OK; }
int cuDeviceGetCount(int* count) { return *count = 2, OK; }
int cuDeviceGet(int* card, int number) { return *card = number, OK; }
int cuDeviceGetName(char* name, int, int card) { return strcpy(name, card ? "Mock V100" : "Mock H100"), OK; }
int cuDeviceComputeCapability(int* major, int* minor, int card) { return *major = card ? 7 : 9, *minor = 0, OK; }
int cuDeviceGetAttribute(int* value, int which, int) { return *value = 132, which == 16 ? OK : INVALID_VALUE; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = MEMORY, OK; }
int cuDevicePrimaryCtxRetain(long* context, int card) { CALL; return *context = card + 1, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), OK; }
int cuCtxPopCurrent_v2(long* context) { IN_CONTEXT; return *context = contexts.back(), contexts.pop_back(), OK; }

int cuCtxSynchronize() {
  IN_CONTEXT;
  for (auto& stream : streams)
    if (drain(stream.first)) return CAPTURING;
  return OK;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = MEMORY - in_use(), *total = MEMORY, OK; }

int cuMemAlloc_v2(char** at, size_t size) {
  IN_CONTEXT;
  if (!size || size > MEMORY - in_use()) return size ? NO_MEMORY : INVALID_VALUE;
  device[*at = (char*)memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xff, size)] = {size, contexts.back() - 1};
  return OK;
}

int cuMemFree_v2(char* at) {
  IN_CONTEXT;
  for (auto& stream : streams) drain(stream.first);
  return device.erase(at) ? free(at), OK : INVALID_VALUE;
}

int cuMemHostAlloc(char** at, size_t size, unsigned) { IN_CONTEXT; return pinned[*at = (char*)malloc(size)] = {size}, OK; }
int cuMemFreeHost(char* at) { IN_CONTEXT; return pinned.erase(at) ? free(at), OK : INVALID_VALUE; }

int cuPointerGetAttribute(int* card, int which, char* at) {
  IN_CONTEXT;
  Block* block = holder(device, at, 1);
  return which == 9 && block ? *card = block->card, OK : INVALID_VALUE;
}

int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t n, Stream* s) { IN_CONTEXT; return copy(to, true, from, false, n, s); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t n, Stream* s) { IN_CONTEXT; return copy(to, false, from, true, n, s); }
int cuMemcpyDtoDAsync_v2(void* to, void* from, size_t n, Stream* s) { IN_CONTEXT; return copy(to, true, from, true, n, s); }
int cuMemcpyHtoD_v2(void* to, void* from, size_t n) { IN_CONTEXT; return memcpy(to, from, n), OK; }
int cuMemcpyDtoH_v2(void* to, void* from, size_t n) { IN_CONTEXT; return memcpy(to, from, n), OK; }

int cuStreamCreate(Stream** stream, unsigned) { IN_CONTEXT; return streams[*stream = new Stream{}] = true, OK; }
int cuStreamDestroy_v2(Stream* stream) { IN_CONTEXT; return drain(stream), streams.erase(stream), delete stream, OK; }
int cuStreamSynchronize(Stream* stream) { IN_CONTEXT; return drain(stream); }

int cuEventCreate(long** event, unsigned) { IN_CONTEXT; return *event = new long(-1), OK; }
int cuEventDestroy_v2(long* event) { IN_CONTEXT; return delete event, OK; }
int cuEventRecord(long* event, Stream* stream) { IN_CONTEXT; return queue(stream, [=] { *event = clock_ms; }); }
int cuEventElapsedTime_v2(float* ms, long* start, long* end) { return *ms = *end - *start, *end < 0 ? 600 : OK; }

int cuModuleLoadDataEx(void** module, const char* image, unsigned count, int* options, void** values) {
  IN_CONTEXT;
  for (unsigned n = 0; n < count; n++)
    if (options[n] == 4 || options[n] == 6) values[n] = nullptr;  // The lengths of its two logs.
  return *module = kernels, memcmp(image, "\177ELF", 4) || image[18] != (char)190 ? INVALID_IMAGE : OK;
}

int cuModuleUnload(void*) { IN_CONTEXT; return OK; }

int cuModuleGetFunction(void** function, void* module, const char* name) {
  IN_CONTEXT;
  return (*function = dlsym(module, ("launch_" + std::string(name)).c_str())) ? OK : NOT_FOUND;
}

int cuLaunchKernel(int (*function)(const unsigned*, const char*), unsigned gx, unsigned gy, unsigned gz, unsigned x,
                   unsigned y, unsigned z, unsigned, Stream* stream, void**, void** extra) {
  IN_CONTEXT;
  if (!gx || !gy || !gz || x * y * z > 1024) return INVALID_VALUE;
  std::string packed((char*)extra[1], *(size_t*)extra[3]);
  return queue(stream, [=] {
    const unsigned sizes[] = {gx, gy, gz, x, y, z};
    counts["faults"] += function(sizes, packed.data());
    clock_ms += 2;
  });
}

int cuStreamBeginCapture_v2(Stream* stream, int mode) {
  IN_CONTEXT;
  return getenv("MOCK_NO_GRAPHS") || mode != 2 ? INVALID_VALUE : (stream->is_capturing = true, OK);
}

int cuStreamEndCapture(Stream* stream, Work** graph) {
  IN_CONTEXT;
  return *graph = new Work(std::move(stream->captured)), stream->captured.clear(), stream->is_capturing = false, OK;
}

int cuGraphInstantiateWithFlags(Work** ready, Work* graph, unsigned long long) { IN_CONTEXT; return *ready = new Work(*graph), OK; }
int cuGraphDestroy(Work* graph) { IN_CONTEXT; return delete graph, OK; }
int cuGraphExecDestroy(Work* ready) { IN_CONTEXT; return delete ready, OK; }

int cuGraphLaunch(Work* ready, Stream* stream) {
  IN_CONTEXT;
  for (auto& work : *ready) queue(stream, work);
  return OK;
}
}
