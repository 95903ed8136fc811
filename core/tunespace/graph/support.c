// What a model's library calls besides its kernels: its weights, its checks, and its own description.
//
// The weights are a safetensors file. It is either part of the library or lies beside it, and is mapped either way.
// `tunespace_library` comes from the assembly that `library.py` writes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <unistd.h>

enum { ALIGNMENT = 64, MESSAGE_BYTES = 1024 };

typedef struct { int64_t offset, bytes, type_code, type_bits, rank, *shape; } Weight;

extern const struct {
  const char* manifest;
  const char* header;  // the start of the weights' file, or the whole of it if it is part of the library
  int64_t header_bytes, file_bytes, is_beside, count;
  Weight weights[];
} tunespace_library __attribute__((visibility("hidden")));
#define LIBRARY tunespace_library

#define CONTENTS(type, any) ((type*)((any).v_obj + 1))  // what follows an object's header
#define ANY(index, member, value) ((TVMFFIAny){.type_index = (index), .member = (value)})
#define EXPORT(name) int __tvm_ffi_tunespace_##name(void* self, TVMFFIAny* arguments, int count, TVMFFIAny* result)

static int call_tvm(const char* name, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  TVMFFIObjectHandle function = NULL;
  TVMFFIAny ignored = {0};
  int error = TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  error = error ? error : TVMFFIFunctionCall(function, arguments, count, result ? result : &ignored);
  TVMFFIObjectDecRef(function);
  return error;
}

static int fail(const char* kind, const char* message) { return TVMFFIErrorSetRaisedFromCStr(kind, message), -1; }

static const char* text_of(const TVMFFIAny* string) {
  if (string->type_index == kTVMFFISmallStr) return string->v_bytes;
  return string->type_index == kTVMFFIRawStr ? string->v_c_str : CONTENTS(TVMFFIByteArray, *string)->data;
}

EXPORT(manifest) { return TVMFFIAnyViewToOwnedAny(&ANY(kTVMFFIRawStr, v_c_str, LIBRARY.manifest), result); }

// The weights

static const char* mapped_file;
static char trouble[PATH_MAX + MESSAGE_BYTES];

// This runs as the library is loaded, so a later export to the same path cannot give it another model's weights.
__attribute__((constructor)) static void map_weights(void) {
  Dl_info self;
  char path[PATH_MAX + 32] = "";
  if (!LIBRARY.is_beside) mapped_file = LIBRARY.header;
  if (!LIBRARY.is_beside || !dladdr(map_weights, &self) || !realpath(self.dli_fname, path)) return;
  char* suffix = strrchr(strrchr(path, '/') + 2, '.');
  strcpy(suffix ? suffix : path + strlen(path), ".weights.safetensors");
  struct stat status;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  const int fits = file >= 0 && !fstat(file, &status) && status.st_size == LIBRARY.file_bytes;
  const char* data = fits ? mmap(NULL, LIBRARY.file_bytes, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
  if (data != MAP_FAILED && !memcmp(data, LIBRARY.header, LIBRARY.header_bytes)) mapped_file = data;
  const char* fault = file < 0 ? "cannot be opened" : "is not the file that was exported with this library";
  snprintf(trouble, sizeof trouble, "%s %s; keep the two files together, or export the model again", path, fault);
  if (file >= 0) close(file);
}

EXPORT(require_weights) { return mapped_file ? 0 : fail("RuntimeError", trouble); }

static void free_description(DLManagedTensor* tensor) { free(tensor); }

// A CPU reads the mapped file itself. Other devices get a copy, and so does a weight that the format left misaligned.
static int load_weight(const Weight* weight, DLDevice device, TVMFFIAny* tensor) {
  char* data = (char*)mapped_file + weight->offset;
  const DLDataType type = {weight->type_code, weight->type_bits, 1};
  if (device.device_type == kDLCPU && (uintptr_t)data % ALIGNMENT == 0) {
    DLManagedTensor* view = calloc(1, sizeof *view);
    *view = (DLManagedTensor){{data, device, weight->rank, type, weight->shape}, NULL, free_description};
    tensor->type_index = kTVMFFITensor;
    return TVMFFITensorFromDLPack(view, 0, 0, &tensor->v_ptr);
  }
  TVMFFIAny extents[weight->rank + 1], shape = {0};
  for (int axis = 0; axis < weight->rank; ++axis) extents[axis] = ANY(kTVMFFIInt, v_int64, weight->shape[axis]);
  if (call_tvm("ffi.Shape", extents, weight->rank, &shape)) return -1;
  TVMFFIAny request[] = {shape, ANY(kTVMFFIDataType, v_dtype, type), ANY(kTVMFFIDevice, v_device, device), {0}};
  const int error = call_tvm("runtime.TVMTensorAllocWithScope", request, 4, tensor);
  TVMFFIObjectDecRef(shape.v_obj);
  TVMFFIAny copy[] = {*tensor, ANY(kTVMFFIOpaquePtr, v_ptr, data), ANY(kTVMFFIInt, v_int64, weight->bytes)};
  return error ? error : call_tvm("runtime.TVMTensorCopyFromBytes", copy, 3, NULL);
}

static int load_weights(DLDevice device, TVMFFIAny* array) {
  TVMFFIAny* tensors = calloc(LIBRARY.count, sizeof *tensors);
  int error = mapped_file ? 0 : fail("RuntimeError", trouble);
  for (int64_t i = 0; !error && i < LIBRARY.count; ++i) {
    int64_t first = 0;  // equal weights, such as those of two entry points, lie at one place and become one tensor
    while (LIBRARY.weights[first].offset != LIBRARY.weights[i].offset) ++first;
    error = first < i ? TVMFFIAnyViewToOwnedAny(&tensors[first], &tensors[i])
                      : load_weight(&LIBRARY.weights[i], device, &tensors[i]);
  }
  error = error ? error : call_tvm("ffi.Array", tensors, LIBRARY.count, array);
  for (int64_t i = 0; i < LIBRARY.count; ++i) TVMFFIObjectDecRef(tensors[i].v_obj);
  return free(tensors), error;
}

// A virtual machine keeps each constant of its program on its device. One of them, the anchor, stands for the machine
// here: it says which device the weights go to, and they are freed when it is.
typedef struct Loaded {
  TVMFFIObject* anchor;
  void (*delete_anchor)(void*, int);
  TVMFFIAny weights;
  struct Loaded* next;
} Loaded;

static Loaded* all_loaded;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Loaded** link_to(const void* anchor) {
  Loaded** link = &all_loaded;
  while (*link && (*link)->anchor != anchor) link = &(*link)->next;
  return link;
}

static void unload(void* anchor, int flags) {
  pthread_mutex_lock(&lock);
  Loaded **link = link_to(anchor), loaded = **link;
  free(*link), *link = loaded.next;
  pthread_mutex_unlock(&lock);
  TVMFFIObjectDecRef(loaded.weights.v_obj);
  (loaded.anchor->deleter = loaded.delete_anchor)(anchor, flags);
}

// Takes the anchor, and returns an array of the weights.
EXPORT(weights) {
  TVMFFIObject* anchor = arguments[0].v_obj;
  TVMFFIAny weights = {0};
  Dl_info library;
  pthread_mutex_lock(&lock);
  Loaded** link = link_to(anchor);
  if (!*link && !load_weights(CONTENTS(DLTensor, arguments[0])->device, &weights)) {
    if (dladdr(unload, &library)) dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    *(*link = malloc(sizeof(Loaded))) = (Loaded){anchor, anchor->deleter, weights, NULL};
    anchor->deleter = unload;
  }
  const int error = *link ? TVMFFIAnyViewToOwnedAny(&(*link)->weights, result) : -1;
  pthread_mutex_unlock(&lock);
  return error;
}

// The checks

// Takes a shape that holds a slack and then the dimensions that it depends on, a message, and the dimensions' names.
EXPORT(require) {
  const int64_t* sizes = CONTENTS(TVMFFIShapeCell, arguments[0])->data;
  if (sizes[0] >= 0) return 0;
  char message[MESSAGE_BYTES];
  size_t used = snprintf(message, sizeof message, "%s", text_of(&arguments[1]));
  for (int i = 2; i < count && used < sizeof message; ++i)
    used += snprintf(message + used, sizeof message - used, "%s %s is %lld", i == 2 ? "; here" : ",",
                     text_of(&arguments[i]), (long long)sizes[i - 1]);
  return fail("ValueError", message);
}

// Find the least and the greatest element of an int32 or int64 tensor, on whatever device it is.
static int span_of(TVMFFIAny any, int64_t* least, int64_t* greatest) {
  const DLTensor* tensor = any.type_index == kTVMFFITensor ? CONTENTS(DLTensor, any) : any.v_ptr;
  int64_t elements = 1;
  for (int axis = 0; axis < tensor->ndim; ++axis) elements *= tensor->shape[axis];
  const int64_t bytes = elements * tensor->dtype.bits / 8;
  const DLDevice device = tensor->device;
  char *copy = device.device_type == kDLCPU || !bytes ? NULL : malloc(bytes), *data = tensor->data + tensor->byte_offset;
  int error = 0;
  if (copy) {
    void* stream = TVMFFIEnvGetStream(device.device_type, device.device_id);
    TVMFFIAny wait[] = {ANY(kTVMFFIDevice, v_device, device), ANY(kTVMFFIInt, v_int64, (intptr_t)stream)};
    TVMFFIAny fetch[] = {any, ANY(kTVMFFIOpaquePtr, v_ptr, data = copy), ANY(kTVMFFIInt, v_int64, bytes)};
    error = call_tvm("runtime.Device_StreamSync", wait, 2, NULL) || call_tvm("runtime.TVMTensorCopyToBytes", fetch, 3, NULL);
  }
  *least = INT64_MAX, *greatest = INT64_MIN;
  for (int64_t i = 0; !error && i < elements; ++i) {
    const int64_t element = tensor->dtype.bits == 64 ? ((int64_t*)data)[i] : ((int32_t*)data)[i];
    if (element < *least) *least = element;
    if (element > *greatest) *greatest = element;
  }
  return free(copy), -error;
}

// Takes a tensor, a shape that holds the lowest and the highest value allowed, and a message.
EXPORT(require_within) {
  const int64_t* bounds = CONTENTS(TVMFFIShapeCell, arguments[1])->data;
  int64_t least, greatest;
  if (span_of(arguments[0], &least, &greatest)) return -1;
  if (least >= bounds[0] && greatest <= bounds[1]) return 0;
  char message[MESSAGE_BYTES];
  const long long found = least < bounds[0] ? least : greatest;
  if (bounds[0] == bounds[1]) return fail("ValueError", text_of(&arguments[2]));
  snprintf(message, sizeof message, "%s; found %lld", text_of(&arguments[2]), found);
  return fail("IndexError", message);
}

// Takes a tensor of one integer, and returns that as a shape.
EXPORT(size) {
  int64_t size;
  return span_of(arguments[0], &size, &size) ? -1 : call_tvm("ffi.Shape", &ANY(kTVMFFIInt, v_int64, size), 1, result);
}
