/* A stand-in for the CANN runtime: synchronous devices whose memory is host memory.
 * Trailing arguments that are not needed are left out, which the C calling convention allows. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BAD_PARAMETER = 107000, BAD_DEVICE = 107001, NO_CONTEXT = 107002, CAPTURED = 107027 };
enum { OUT_OF_MEMORY = 207001, TIMED_OUT = 507046 };
enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };

/* Shared with Python: runtime.py has the same fields. */
struct {
  int64_t devices, memory, unusable, stuck, tracing, read_backs, syncs;
  char soc[64], cann[64];
} sim;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int current = -1;
static __thread int muted;
static __thread char message[256];
static void* captured_stream;
static uintptr_t handles;

static int fail(int code, const char* text) {
  snprintf(message, sizeof message, "simulated NPU: %s", text);
  return code;
}
int sim_not_simulated(const char* name) {
  snprintf(message, sizeof message, "simulated NPU: %s is not simulated", name);
  return 1;
}
const char* aclGetRecentErrMsg(void) { return message; }

/* Set around the vendor's adapter, whose copies would overwrite live tensors with values never computed. */
void sim_mute(int on) { muted = on; }

/* ---- The trace of aclnn calls ---- */

const char** sim_trace;
size_t sim_trace_length;

int sim_record(const char* name) {
  static size_t room;
  if (!sim.tracing) return 0;
  pthread_mutex_lock(&lock);
  if (sim_trace_length == room) sim_trace = realloc(sim_trace, (room = 2 * room + 4096) * sizeof name);
  sim_trace[sim_trace_length++] = name;
  pthread_mutex_unlock(&lock);
  return 0;
}

/* The older, compiled-on-demand operators, which a 310P takes by default. */
static char descriptor;
void* aclCreateDataBuffer(void) { return &descriptor; }
void* aclCreateTensorDesc(void) { return &descriptor; }
void* aclopCreateAttr(void) { return &descriptor; }
int aclopCompileAndExecute(void) { return sim_record("aclopCompileAndExecute"); }

/* ---- Devices ---- */

const char* aclrtGetSocName(void) { return sim.soc; }
int aclInit(void) { return sim.devices ? 0 : fail(BAD_DEVICE, "no device is present"); }
int aclrtGetDeviceCount(uint32_t* count) {
  *count = sim.devices;
  return 0;
}
int aclrtSetDevice(int id) {
  if (sim.unusable) return fail(sim.unusable, "the device is present but cannot be opened");
  if (id < 0 || id >= sim.devices) return fail(BAD_DEVICE, "no such device");
  current = id;
  return 0;
}
int aclrtGetDevice(int* id) {
  if (!sim.devices) return fail(BAD_DEVICE, "no device is present"); /* NO_CONTEXT would abort here */
  if (current < 0) return NO_CONTEXT;
  *id = current;
  return 0;
}
int aclrtGetCurrentContext(intptr_t* context) {
  *context = current + 1;
  return current < 0 ? NO_CONTEXT : 0;
}
int aclrtSetCurrentContext(intptr_t context) {
  current = context - 1;
  return 0;
}
int aclrtGetSysParamOpt(int option, int64_t* value) {
  *value = 0;
  return 0;
}
int aclGetDeviceCapability(uint32_t id, int what, int64_t* value) {
  *value = what == 2 ? 192 << 20 : 20;
  return 0;
}
int aclrtGetDeviceInfo(uint32_t id, int what, int64_t* value) {
  enum { TOTAL_MEMORY = 301, L2_CACHE = 302 };
  *value = what == TOTAL_MEMORY ? sim.memory : what == L2_CACHE ? 192 << 20 : 20;
  return 0;
}
int aclrtGetDeviceResLimit(int id, int what, uint32_t* value) {
  *value = 20;
  return 0;
}
int aclrtDeviceGetUuid(int id, char* uuid) {
  memset(uuid, id + 1, 16);
  return 0;
}
int aclrtDeviceCanAccessPeer(int* can) {
  *can = 1;
  return 0;
}
int aclrtDeviceEnablePeerAccess(void) { return 0; }
int aclsysGetCANNVersion(int package, char* version) {
  strcpy(version, package == 7 ? "25.5.0" : sim.cann); /* 7 is the driver */
  return 0;
}
int aclsysGetVersionStr(const char* package, char* version) {
  strcpy(version, sim.cann);
  return 0;
}

/* ---- Memory ---- */

enum { POISON_BYTES = 32 << 20, QUARANTINE = 256 };
typedef struct Block {
  char* start;
  size_t size;
  struct Block* next;
} Block;
static Block *device_blocks, *pinned_blocks;
static int64_t used;

static void remember(Block** list, void* start, size_t size) {
  Block* block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (Block){start, size, *list};
  *list = block;
  pthread_mutex_unlock(&lock);
}
static size_t forget(Block** list, void* start) {
  size_t size = 0;
  pthread_mutex_lock(&lock);
  while (*list && (*list)->start != start) list = &(*list)->next;
  if (*list) {
    Block* block = *list;
    size = block->size;
    *list = block->next;
    free(block);
  }
  pthread_mutex_unlock(&lock);
  return size;
}
static int holds(Block** list, const char* address) {
  pthread_mutex_lock(&lock);
  Block* block = *list;
  while (block && !(block->start <= address && address < block->start + block->size)) block = block->next;
  pthread_mutex_unlock(&lock);
  return block != NULL;
}

/* 0x7FFF repeated is NaN in every float type, and a wild index in every wide integer type. */
static int poison_file;
static void create_poison(void) {
  uint16_t page[32768];
  for (size_t i = 0; i < sizeof page / 2; ++i) page[i] = 0x7FFF;
  poison_file = memfd_create("npu-sim", MFD_CLOEXEC);
  for (size_t done = 0; done < POISON_BYTES; done += sizeof page)
    if (write(poison_file, page, sizeof page) != sizeof page) abort();
}
/* Copy-on-write mappings of one file: memory reads as poison, and costs nothing until it is written. */
static int poison(char* start, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, create_poison);
  for (size_t at = 0; at < size; at += POISON_BYTES) {
    size_t part = size - at < POISON_BYTES ? size - at : POISON_BYTES;
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start + at, part, PROT_READ | PROT_WRITE, flags, poison_file, 0) == MAP_FAILED)
      return fail(OUT_OF_MEMORY, "the host could not map the memory");
  }
  return 0;
}
static int charge(size_t size) {
  if (__atomic_add_fetch(&used, size, __ATOMIC_RELAXED) <= sim.memory) return 0;
  __atomic_sub_fetch(&used, size, __ATOMIC_RELAXED);
  return fail(OUT_OF_MEMORY, "out of device memory; NPU_SIM_MEMORY_GIB sets how much there is");
}
static void refund(size_t size) { __atomic_sub_fetch(&used, size, __ATOMIC_RELAXED); }

int aclrtGetMemInfo(int kind, size_t* left, size_t* all) {
  *left = sim.memory - used;
  *all = sim.memory;
  return 0;
}
int aclrtReserveMemAddress(void** out, size_t size) {
  *out = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*out == MAP_FAILED) return fail(OUT_OF_MEMORY, "the host could not reserve the addresses");
  remember(&device_blocks, *out, size);
  return 0;
}
/* Freed memory stays mapped for a while, so a graph that still points there reads poison and does not crash.
 */
static size_t retire(void* start) {
  static Block retired[QUARANTINE];
  static size_t count;
  size_t size = forget(&device_blocks, start);
  poison(start, size);
  Block* oldest = &retired[__atomic_fetch_add(&count, 1, __ATOMIC_RELAXED) % QUARANTINE];
  if (oldest->size) munmap(oldest->start, oldest->size);
  *oldest = (Block){start, size, NULL};
  return size;
}
int aclrtReleaseMemAddress(void* start) {
  retire(start);
  return 0;
}
int aclrtMallocPhysical(size_t* handle, size_t size) {
  *handle = size;
  return charge(size);
}
int aclrtFreePhysical(size_t handle) {
  refund(handle);
  return 0;
}
int aclrtMapMem(void* start, size_t size) { return poison(start, size); }
int aclrtMalloc(void** out, size_t size) {
  int error = charge(size);
  if (error) return error;
  if ((error = aclrtReserveMemAddress(out, size)) || (error = poison(*out, size))) refund(size);
  return error;
}
int aclrtMallocAlign32(void** out, size_t size) { return aclrtMalloc(out, size); }
int aclrtFree(void* start) {
  refund(retire(start));
  return 0;
}
int aclrtMallocHost(void** out, size_t size) {
  if (posix_memalign(out, 512, size)) return fail(OUT_OF_MEMORY, "out of host memory");
  remember(&pinned_blocks, *out, size);
  return 0;
}
int aclrtMallocHostWithCfg(void** out, size_t size) { return aclrtMallocHost(out, size); }
int aclrtFreeHost(void* start) {
  forget(&pinned_blocks, start);
  free(start);
  return 0;
}
int aclrtPointerGetAttributes(const void* address, uint32_t* location) {
  location[0] = 0;
  location[1] = holds(&pinned_blocks, address) ? 0 : holds(&device_blocks, address) ? 1 : 2;
  return 0;
}

/* ---- Waiting ---- */

extern int PyGILState_Check(void);
extern void* PyEval_SaveThread(void);
extern void PyEval_RestoreThread(void*);

static int wait_for_device(int timeout_ms) {
  __atomic_add_fetch(&sim.syncs, 1, __ATOMIC_RELAXED);
  if (!sim.stuck) return 0;
  /* Inside an operator the lock is held only because the simulator's Python kernel took it. */
  void* thread = muted && PyGILState_Check() ? PyEval_SaveThread() : NULL;
  for (int waited = 0; sim.stuck && (timeout_ms < 0 || waited < timeout_ms); waited += 10) usleep(10000);
  if (thread) PyEval_RestoreThread(thread);
  return sim.stuck ? fail(TIMED_OUT, "the wait timed out") : 0;
}
static int wait_unless(int capturing, int timeout_ms) {
  return capturing ? fail(CAPTURED, "the host cannot wait for the device during graph capture")
                   : wait_for_device(timeout_ms);
}
int aclrtSynchronizeDevice(void) { return wait_unless(captured_stream != NULL, -1); }
int aclrtSynchronizeDeviceWithTimeout(int ms) { return wait_unless(captured_stream != NULL, ms); }
int aclrtSynchronizeStream(void* stream) {
  return wait_unless(captured_stream && stream == captured_stream, -1);
}
int aclrtSynchronizeStreamWithTimeout(void* stream, int ms) {
  return wait_unless(captured_stream && stream == captured_stream, ms);
}
int aclrtSynchronizeEvent(void) { return wait_unless(captured_stream != NULL, -1); }
int aclrtQueryEventStatus(void* event, int* done) {
  *done = !sim.stuck;
  return 0;
}
int aclrtQueryEventWaitStatus(void* event, int* waiting) {
  *waiting = sim.stuck != 0;
  return 0;
}
int aclrtStreamQuery(void* stream, int* busy) {
  *busy = sim.stuck != 0;
  return 0;
}
int aclrtEventElapsedTime(float* ms) {
  *ms = 0;
  return 0;
}

/* ---- Copies ---- */

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind) {
  if (size > room) return fail(BAD_PARAMETER, "the copy is larger than its destination");
  if (kind == DEVICE_TO_HOST) {
    if (captured_stream) return 0;
    __atomic_add_fetch(&sim.read_backs, 1, __ATOMIC_RELAXED);
  } else if (muted && kind != HOST_TO_HOST) {
    return 0;
  }
  memmove(to, from, size);
  return 0;
}
int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  if (captured_stream) return fail(CAPTURED, "a blocking copy cannot be made during graph capture");
  return aclrtMemcpyAsync(to, room, from, size, kind);
}
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t size, int kind) {
  return aclrtMemcpyAsync(to, room, from, size, kind);
}
int aclrtMemset(void* to, size_t room, int value, size_t size) {
  if (!muted) memset(to, value, size);
  return 0;
}
int aclrtMemsetAsync(void* to, size_t room, int value, size_t size) {
  return aclrtMemset(to, room, value, size);
}

/* ---- Streams, events and capture; graphs.py keeps what a graph contains ---- */

static int handle(uintptr_t* out) {
  *out = __atomic_add_fetch(&handles, 16, __ATOMIC_RELAXED);
  return 0;
}
int aclrtCreateStream(uintptr_t* out) { return handle(out); }
int aclrtCreateStreamWithConfig(uintptr_t* out) { return handle(out); }
int aclrtCreateEventWithFlag(uintptr_t* out) { return handle(out); }
int aclrtCreateEventExWithFlag(uintptr_t* out) { return handle(out); }
int aclrtStreamGetId(uintptr_t stream, int32_t* id) {
  *id = stream / 16;
  return 0;
}

static uintptr_t model;
int aclmdlRICaptureBegin(void* stream) {
  if (captured_stream) return fail(CAPTURED, "another capture is under way");
  captured_stream = stream;
  return handle(&model);
}
int aclmdlRICaptureGetInfo(void* stream, int* active, uintptr_t* out) {
  *active = captured_stream && stream == captured_stream;
  if (out && *active) *out = model;
  return 0;
}
int aclmdlRICaptureEnd(void* stream, uintptr_t* out) {
  captured_stream = NULL;
  *out = model;
  return 0;
}
int aclmdlRIGetId(uintptr_t graph, uint32_t* id) {
  *id = graph / 16;
  return 0;
}
