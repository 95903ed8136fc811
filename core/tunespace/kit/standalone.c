// Calls a kernel's library with as little of TVM's runtime as it needs. `standalone.py` lays out the file.
// usage: program LIBRARY FILE [CYCLE_COUNTER]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

// The file starts with 64-bit words: these three, and then each argument's description and shape.
enum { NANOSECONDS, CYCLES, COUNT, FIRST_ARGUMENT };
typedef struct { int64_t type_code, type_bits, rank, value, shape[]; } Argument;  // a tensor's value is its offset
enum { SCALAR = -1, ALIGNMENT = 64 };

typedef struct { void* barrier; int32_t tasks; } Team;

static void stop(const char* reason) { fprintf(stderr, "%s\n", reason), exit(1); }

static void* allocate(int kind, int device, uint64_t bytes, int type_code, int type_bits) {
  return aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
}
static int release(int kind, int device, void* memory) { return free(memory), 0; }
static int launch(int (*task)(int, Team*, void*), void* data, int tasks) { return task(0, &(Team){NULL, 1}, data); }
static int barrier(int task, Team* team) { return 0; }

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) { fputs(message, stderr); }
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (int i = 0; i < count; ++i) fputs(parts[i], stderr);
}

// A library reaches the runtime through pointers, which whoever loads it has to fill in.
static void provide(void* library, const char* name, void* function) {
  void** pointer = dlsym(library, name);
  if (pointer) *pointer = function;
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void run(TVMFFISafeCallType kernel, int64_t (*cycles)(void), int file, int sharing) {
  int64_t* words = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, sharing, file, 0);
  if (words == MAP_FAILED) stop("cannot map the arguments");
  DLTensor tensors[words[COUNT]];
  TVMFFIAny arguments[words[COUNT]], result = {0};
  Argument* next = (Argument*)(words + FIRST_ARGUMENT);
  for (int i = 0; i < words[COUNT]; ++i) {
    if (next->rank == SCALAR) {
      const int32_t kind = next->type_code == kDLFloat ? kTVMFFIFloat : kTVMFFIInt;
      arguments[i] = (TVMFFIAny){.type_index = kind, .v_int64 = next->value};
    } else {
      const DLDataType type = {next->type_code, next->type_bits, 1};
      tensors[i] = (DLTensor){(char*)words + next->value, {kDLCPU, 0}, next->rank, type, next->shape};
      arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
    }
    next = (Argument*)(next->shape + (next->rank == SCALAR ? 0 : next->rank));
  }
  const int64_t first_cycle = cycles ? cycles() : 0, start = nanoseconds();
  if (kernel(NULL, arguments, words[COUNT], &result)) stop("");
  words[NANOSECONDS] = nanoseconds() - start;
  words[CYCLES] = cycles ? cycles() - first_cycle : 0;
}

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) stop(dlerror());
  provide(library, "__TVMBackendAllocWorkspace", allocate);
  provide(library, "__TVMBackendFreeWorkspace", release);
  provide(library, "__TVMBackendParallelLaunch", launch);
  provide(library, "__TVMBackendParallelBarrier", barrier);
  provide(library, "__TVMFFIErrorSetRaisedFromCStr", TVMFFIErrorSetRaisedFromCStr);
  provide(library, "__TVMFFIErrorSetRaisedFromCStrParts", TVMFFIErrorSetRaisedFromCStrParts);
  void *kernel = dlsym(library, "__tvm_ffi_main"), *cycles = count > 3 ? dlsym(library, words[3]) : NULL;
  if (!kernel || (count > 3 && !cycles)) stop(dlerror());
  const int file = open(words[2], O_RDWR);
  if (!cycles) run(kernel, NULL, file, MAP_PRIVATE);  // on a copy, to warm the caches and an emulator's translations
  run(kernel, cycles, file, MAP_SHARED);
}
