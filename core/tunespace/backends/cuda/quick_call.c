// The checks around one call of a kernel. In Python they would take as long as the launch itself.
//
// The kernel's own entry code checks shapes, types, strides and devices before it does any work. It checks neither
// alignment nor overlap, and it changes the thread's current device. This file sees to those three.
#include <dlfcn.h>
#include <pthread.h>
#include <tvm/ffi/c_api.h>

enum { ALIGNMENT = 64, MOST_ARGUMENTS = 63 };

static int (*get_context)(void** context);
static int (*set_context)(void* context);
static pthread_once_t driver_loaded = PTHREAD_ONCE_INIT;

static void load_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  get_context = dlsym(driver, "cuCtxGetCurrent");
  set_context = dlsym(driver, "cuCtxSetCurrent");
}

// Whether every tensor is aligned, and no output overlaps another tensor. Bit i of `outputs` is set for an output.
static int can_use_in_place(const TVMFFIAny* values, int count, int64_t outputs) {
  uintptr_t starts[MOST_ARGUMENTS], ends[MOST_ARGUMENTS];
  for (int i = 0; i < count; ++i) {
    starts[i] = ends[i] = 0;
    if (values[i].type_index != kTVMFFITensor && values[i].type_index != kTVMFFIDLTensorPtr) continue;
    const DLTensor* tensor = values[i].type_index == kTVMFFITensor ? (void*)(values[i].v_obj + 1) : values[i].v_ptr;
    uintptr_t bytes = (tensor->dtype.bits * tensor->dtype.lanes + 7) / 8;
    for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
    starts[i] = (uintptr_t)tensor->data + tensor->byte_offset, ends[i] = starts[i] + bytes;
    if (starts[i] % ALIGNMENT) return 0;
    for (int j = 0; j < i; ++j)
      if ((outputs >> i | outputs >> j) & 1 && starts[i] < ends[j] && starts[j] < ends[i]) return 0;
  }
  return 1;
}

// The arguments are the kernel, the bits of its outputs, and its own arguments. The result says whether it ran.
int __tvm_ffi_tunespace_quick_call(void* self, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  void *before, *after;
  pthread_once(&driver_loaded, load_driver);
  const int fits = count - 2 <= MOST_ARGUMENTS && can_use_in_place(arguments + 2, count - 2, arguments[1].v_int64);
  const int can_run = fits && !get_context(&before);
  const int error = can_run ? TVMFFIFunctionCall(arguments[0].v_obj, arguments + 2, count - 2, result) : 0;
  if (can_run && !get_context(&after) && after != before) set_context(before);
  *result = (TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = can_run};
  return error;
}
