// The kernels that Triton compiles, which are loaded and launched through the driver. A module is a cubin: an
// ELF file that has each kernel's machine code and the size of each parameter. So the log has a digest of the
// code, and every argument.
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "null_gpu.h"

enum { kMostParameters = 1024 };
enum { kThreadsAttribute = 0, kRegistersAttribute = 4 };  // CUfunction_attribute
enum { kSizedRecord = 4, kParameterRecord = 0x17, kParameterSizeShift = 18 };

typedef struct {
  char* name;
  uint32_t digest;
  size_t parameter_count;
  size_t parameter_sizes[kMostParameters];
} Kernel;

// The section ".nv.info.KERNEL" is a sequence of these. Only a kSizedRecord has a body, of `size` bytes.
typedef struct {
  uint8_t format, kind;
  uint16_t size;
} Record;

// The body of a kParameterRecord.
typedef struct {
  uint32_t unused;
  uint16_t position, offset;
  uint32_t size_and_flags;
} Parameter;

// The start of CUlaunchConfig.
typedef struct {
  Dimensions grid;
  Dimensions block;
  unsigned shared_bytes;
  Stream* stream;
} Launch;

typedef struct {
  const uint8_t* start;
  const uint8_t* end;
} Bytes;

// The section whose name is `prefix` and then `name`. It is empty if there is none.
static Bytes section(const Elf64_Ehdr* module, const char* prefix, const char* name) {
  const uint8_t* file = (const uint8_t*)module;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(file + module->e_shoff);
  const char* titles = (const char*)file + sections[module->e_shstrndx].sh_offset;
  for (const Elf64_Shdr* it = sections; it < sections + module->e_shnum; ++it) {
    const char* title = titles + it->sh_name;
    if (strncmp(title, prefix, strlen(prefix)) == 0 && strcmp(title + strlen(prefix), name) == 0) {
      return (Bytes){file + it->sh_offset, file + it->sh_offset + it->sh_size};
    }
  }
  return (Bytes){NULL, NULL};
}

static uint32_t fnv1a(Bytes bytes) {
  uint32_t digest = 2166136261U;
  for (const uint8_t* it = bytes.start; it < bytes.end; ++it) digest = (digest ^ *it) * 16777619U;
  return digest;
}

static Status read_parameters(Kernel* kernel, Bytes records) {
  for (const uint8_t* it = records.start; it < records.end;) {
    const Record* record = (const Record*)it;
    it += sizeof(Record);
    if (record->format != kSizedRecord) continue;
    if (record->kind == kParameterRecord) {
      const Parameter* parameter = (const Parameter*)it;
      if (parameter->position >= kMostParameters) return kInvalidValue;
      kernel->parameter_sizes[parameter->position] = parameter->size_and_flags >> kParameterSizeShift;
      ++kernel->parameter_count;
    }
    it += record->size;
  }
  return kSuccess;
}

// The caller gives no size, and may free the image. It ends with one of its two tables of headers.
Status cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
  if (memcmp(image->e_ident, ELFMAG, SELFMAG) != 0) return kInvalidValue;
  const size_t sections_end = image->e_shoff + ((size_t)image->e_shnum * image->e_shentsize);
  const size_t segments_end = image->e_phoff + ((size_t)image->e_phnum * image->e_phentsize);
  const size_t size = sections_end > segments_end ? sections_end : segments_end;
  *module = memcpy(malloc(size), image, size);
  return kSuccess;
}

Status cuModuleLoadDataEx(void** module, const Elf64_Ehdr* image) { return cuModuleLoadData(module, image); }

Status cuModuleLoad(void** module, const char* path) {
  FILE* file = fopen(path, "rb");
  if (!file) return kInvalidValue;
  struct stat about;
  bool is_read = fstat(fileno(file), &about) == 0;
  if (is_read) {
    *module = malloc(about.st_size);
    is_read = fread(*module, about.st_size, 1, file) == 1;
  }
  fclose(file);
  return is_read ? kSuccess : kInvalidValue;
}

Status cuModuleGetFunction(Kernel** result, const Elf64_Ehdr* module, const char* name) {
  const Bytes code = section(module, ".text.", name);
  if (!code.start) return kInvalidValue;
  Kernel* kernel = *result = calloc(1, sizeof(Kernel));
  kernel->name = strdup(name);
  kernel->digest = fnv1a(code);
  return read_parameters(kernel, section(module, ".nv.info.", name));
}

Status cuFuncGetAttribute(int* value, int attribute) {
  *value = 0;
  if (attribute == kThreadsAttribute) *value = kThreadsPerBlock;
  if (attribute == kRegistersAttribute) *value = kRegistersPerThread;
  return kSuccess;
}

Status cuLaunchKernelEx(const Launch* launch, const Kernel* kernel, void** arguments) {
  Log listed = {0};
  listed.file = open_memstream(&listed.text, &listed.size);
  for (size_t i = 0; i < kernel->parameter_count; ++i) {
    uint64_t value = 0;
    const size_t size = kernel->parameter_sizes[i];
    memcpy(&value, arguments[i], size < sizeof value ? size : sizeof value);
    fprintf(listed.file, " %s%lx", is_device_address(value) ? "@" : "", value);
  }
  fclose(listed.file);
  const Dimensions grid = launch->grid;
  log_request(launch->stream, "triton %s code=%08x <%u,%u,%u|%u>%s", kernel->name, kernel->digest, grid.x,
              grid.y, grid.z, launch->block.x, listed.text);
  free(listed.text);
  return kSuccess;
}

Status cuLaunchKernel(const Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream* stream, void** arguments) {
  const Launch launch = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return cuLaunchKernelEx(&launch, kernel, arguments);
}

Status cuModuleUnload(void) { return kSuccess; }
Status cuFuncSetAttribute(void) { return kSuccess; }
Status cuFuncSetCacheConfig(void) { return kSuccess; }
Status cuOccupancyMaxActiveBlocksPerMultiprocessor(void) { return kSuccess; }

// These must exist for the libraries that link to them to load. A call fails, as the log would lack its work.
Status cuLaunchCooperativeKernel(void) { return kInvalidValue; }
Status cuLinkAddData_v2(void) { return kInvalidValue; }
Status cuLinkComplete(void) { return kInvalidValue; }
Status cuLinkCreate_v2(void) { return kInvalidValue; }
Status cuTensorMapEncodeTiled(void) { return kInvalidValue; }
