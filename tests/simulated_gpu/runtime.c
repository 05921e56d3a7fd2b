// Stands in for the CUDA runtime under torch. Device memory is host memory, and no kernel can be launched.
//
// torch calls in here while it holds its allocator's lock, so calling back into Python could deadlock.
// Whatever orders work is written to a journal instead, which machine.py reads before each step of its own.

#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define GPUS 2
#define LOCKED(statement) (pthread_mutex_lock(&lock), ({ statement; }), pthread_mutex_unlock(&lock))
#define ACCEPT(name) int accepted_##name() __asm__(#name); int accepted_##name() { return 0; }

// In the order of `Machine._journal_readers`.
enum Call { NEW_STREAM, RECORD, WAIT_EVENT, SYNC_EVENT, SYNC_STREAM, SYNC_GPU, BEGIN_CAPTURE, END_CAPTURE, REPLAY };
typedef struct { int64_t call, gpu, stream, object; } Entry;
typedef struct Range { char *start; size_t size; int kind; struct Range *next; } Range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Entry *journal;
static size_t entries_written, entries_read;
static Range *allocations, *captures;  // A capture is a range that starts at its stream's handle.
static struct cudaDeviceProp properties[GPUS];
static __thread int context = -1;  // The GPU whose context is current, which the fake driver shares.
static __thread enum cudaStreamCaptureMode capture_mode;
static __thread cudaError_t last_error;

static void *new_handle(void) {
  static intptr_t serial = 1 << 30;
  return (void *)__sync_add_and_fetch(&serial, 64);
}

static int current_gpu(void) { return context < 0 ? (context = 0) : context; }

static cudaError_t note(enum Call call, void *stream, void *object) {
  LOCKED(
    if (entries_written % 1024 == 0) journal = realloc(journal, (entries_written + 1024) * sizeof(Entry));
    journal[entries_written++] = ((Entry){call, current_gpu(), (int64_t)stream, (int64_t)object}));
  return cudaSuccess;
}

static void add(Range **list, void *start, size_t size, int kind) {
  Range *range = malloc(sizeof(Range));
  LOCKED(*range = ((Range){start, size, kind, *list}); *list = range);
}

// The range that holds the address, or an empty one.
static Range find(Range **list, const void *address, int removes) {
  Range found = {0};
  pthread_mutex_lock(&lock);
  while (*list && (size_t)((char *)address - (*list)->start) >= (*list)->size) list = &(*list)->next;
  if (*list) found = **list;
  if (*list && removes) free(*list), *list = found.next;
  pthread_mutex_unlock(&lock);
  return found;
}

// For machine.py.

int simulated_next_entry(Entry *entry) {
  int found;
  LOCKED(if ((found = entries_read < entries_written)) *entry = journal[entries_read++];
         else entries_read = entries_written = 0);
  return found;
}

void simulated_describe(int gpu, const char *name, int capability, int sm_count, size_t shared, size_t memory) {
  struct cudaDeviceProp *p = &properties[gpu];
  *p = (struct cudaDeviceProp){
      .major = capability / 10, .minor = capability % 10, .multiProcessorCount = sm_count,
      .totalGlobalMem = memory, .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = shared,
      .sharedMemPerMultiprocessor = shared, .warpSize = 32, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048, .regsPerMultiprocessor = 65536, .l2CacheSize = 4 << 20,
      .maxGridSize = {INT32_MAX, 65535, 65535}, .maxThreadsDim = {1024, 1024, 64}};
  strncpy(p->name, name, sizeof p->name - 1);
}

int *simulated_context(void) { return &context; }
int *simulated_capture_mode(void) { return (int *)&capture_mode; }

size_t simulated_pinned_bytes_from(char *address) {
  Range range = find(&allocations, address, 0);
  return range.kind == cudaMemoryTypeHost ? range.start + range.size - address : 0;
}

// Devices.

cudaError_t cudaGetDeviceCount(int *count) { return *count = GPUS, cudaSuccess; }
cudaError_t cudaGetDevice(int *gpu) { return *gpu = context < 0 ? 0 : context, cudaSuccess; }
cudaError_t cudaSetDevice(int gpu) { return context = gpu, cudaSuccess; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int gpu) { return *p = properties[gpu], cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int gpu) { return *value = 1, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int gpu, int peer) { return *can = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceSynchronize(void) { return note(SYNC_GPU, 0, 0); }

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is_active) { return *flags = 0, *is_active = 1, 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = strcmp(name, "cuDevicePrimaryCtxGetState") ? NULL : cuDevicePrimaryCtxGetState;
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Memory.

static cudaError_t allocate(void **address, size_t size, int kind) {
  current_gpu();
  if (posix_memalign(address, 4096, size)) return cudaErrorMemoryAllocation;
  return add(&allocations, *address, size, kind), cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) { return allocate(address, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void *address) { return free(find(&allocations, address, 1).start), cudaDeviceSynchronize(); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = properties[current_gpu()].totalGlobalMem;
  LOCKED(for (Range *each = allocations; each; each = each->next)
           if (each->kind == cudaMemoryTypeDevice) *available -= each->size < *available ? each->size : *available);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  return *attributes = (struct cudaPointerAttributes){.type = find(&allocations, address, 0).kind}, cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  return memmove(target, source, size), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(target, source, size, kind);
}

// Streams and events. A query always finds the work done, after which the host knows that, as after a wait.

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -1, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return note(NEW_STREAM, *stream = new_handle(), 0); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return note(SYNC_STREAM, stream, 0); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return note(WAIT_EVENT, stream, event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return *event = new_handle(), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return note(RECORD, stream, event); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return note(SYNC_EVENT, 0, event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }
ACCEPT(cudaEventDestroy)

// Captures. One handle names the capture, its graph and that graph's instantiation.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  void *graph = new_handle();
  return add(&captures, stream, 1, (int)(intptr_t)graph), note(BEGIN_CAPTURE, stream, graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = (cudaGraph_t)(intptr_t)find(&captures, stream, 1).kind;
  return note(END_CAPTURE, stream, *graph);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **last, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  intptr_t handle = find(&captures, stream, 0).kind;
  *status = handle ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = handle;
  if (graph) *graph = (cudaGraph_t)handle;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return *mode = __sync_lock_test_and_set(&capture_mode, *mode), cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) { return *executable = (cudaGraphExec_t)graph, cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) { return note(REPLAY, stream, executable); }
ACCEPT(cudaGraphDestroy)
ACCEPT(cudaGraphExecDestroy)

// A kernel of torch's that aten.py has not replaced must fail, or its result would be garbage.

int __cudaPushCallConfiguration() { return last_error = cudaErrorNoKernelImageForDevice; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) { return __cudaPushCallConfiguration(); }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { return __sync_lock_test_and_set(&last_error, cudaSuccess); }
