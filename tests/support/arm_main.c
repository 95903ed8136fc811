// Calls a cross-compiled kernel of three matrices, with as little of TVM's runtime as it needs.
// usage: program M N K A_CODE B_CODE < a b > c     (A is M x K and B is N x K, in bytes; C is int32)
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* sync;
  int tasks;
} Group;

static void* allocate(int kind, int device, uint64_t bytes, int code, int bits) { return aligned_alloc(64, bytes + 64); }
static int release(int kind, int device, void* memory) { return free(memory), 0; }
static int launch(int (*task)(int, Group*, void*), void* data, int count) { return task(0, &(Group){NULL, 1}, data); }
static void fail(const char* kind, const char** parts, int count) {
  for (int i = 0; i < count; ++i) fputs(parts[i], stderr);
}

void* __TVMBackendAllocWorkspace = allocate;
void* __TVMBackendFreeWorkspace = release;
void* __TVMBackendParallelLaunch = launch;
void* __TVMFFIErrorSetRaisedFromCStrParts = fail;
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) { fail(kind, parts, count); }
extern int __tvm_ffi_main(void*, const TVMFFIAny*, int, TVMFFIAny*);

int main(int argc, char** argv) {
  const int64_t m = atoi(argv[1]), n = atoi(argv[2]), k = atoi(argv[3]);
  int64_t shapes[3][2] = {{m, k}, {n, k}, {m, n}};
  DLTensor tensors[3];
  TVMFFIAny arguments[3], result = {0};
  for (int i = 0; i < 3; ++i) {
    const DLDataType type = {i < 2 ? atoi(argv[4 + i]) : kDLInt, i < 2 ? 8 : 32, 1};
    const size_t bytes = shapes[i][0] * shapes[i][1] * type.bits / 8;
    tensors[i] = (DLTensor){allocate(0, 0, bytes, 0, 0), {kDLCPU, 0}, 2, type, shapes[i], NULL, 0};
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
    if (i < 2 && fread(tensors[i].data, 1, bytes, stdin) != bytes) return 2;
  }
  if (__tvm_ffi_main(NULL, arguments, 3, &result)) return 1;
  return fwrite(tensors[2].data, 4, m * n, stdout) != (size_t)(m * n);
}
