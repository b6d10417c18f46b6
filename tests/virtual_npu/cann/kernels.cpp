// Loading and launching. A binary is a shared library built against the simulator.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "launch.h"
#include "virtual.h"

using namespace npu;

namespace {

struct Binary {
  void* library;
  int device;
  const char* callersImage;  // The real loader keeps this pointer, so the bytes must stay as they are.
  std::string image;
  bool isLoaded = true;
};

void run(const Binary& binary, uint32_t blocks, std::string arguments, aclrtPlaceHolderInfo table, Stream& stream) {
  if (!binary.isLoaded) return void(faults[stream.device] = "the kernel was unloaded before it ran");
  std::vector<NpufuseRange> memory;
  std::vector<uint64_t> words((arguments.size() - table.dataOffset) / 8);
  if (!words.empty()) {
    auto address = reinterpret_cast<uintptr_t>(memcpy(words.data(), &arguments[table.dataOffset], 8 * words.size()));
    memcpy(&arguments[table.addrOffset], &address, sizeof address);
    arguments.resize(table.dataOffset);
    memory.push_back({address, 8 * words.size()});
  }
  for (auto& [address, allocation] : allocations)
    if (allocation.device == stream.device) memory.push_back({address, allocation.bytes});
  auto launch = reinterpret_cast<decltype(&npufuse_sim_launch)>(dlsym(binary.library, "npufuse_sim_launch"));
  char message[1024];
  if (launch(blocks, arguments.data(), arguments.size(), memory.data(), memory.size(), memory.data(), memory.size(),
             nullptr, nullptr, message, sizeof message))
    faults[stream.device] = message;
}

}  // namespace

aclError aclrtBinaryLoadFromData(const void* data, size_t bytes, const aclrtBinaryLoadOptions* options,
                                 aclrtBinHandle* handle) {
  ENTER();
  if (currentDevice < 0) return fail(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no device");
  if (!options || options->numOpt != 1 || options->options->type != ACL_RT_BINARY_LOAD_OPT_MAGIC)
    return fail(ACL_ERROR_INVALID_PARAM, "the binary's magic is not given");
  auto* image = static_cast<const char*>(data);
  if (isIdling) return *handle = new Binary{nullptr, currentDevice, image, {}}, ACL_SUCCESS;
  int file = memfd_create("kernel", MFD_CLOEXEC);  // Stays open, since dlopen tells libraries apart by path.
  if (write(file, data, bytes) != ssize_t(bytes)) return fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory");
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!library) return fail(ACL_ERROR_INVALID_PARAM, dlerror());
  bool isMixed = *static_cast<bool*>(dlsym(library, "isMixed"));
  if (options->options->value.magic != (isMixed ? ACL_RT_BINARY_MAGIC_ELF_AICORE : ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE))
    return fail(ACL_ERROR_INVALID_PARAM, "the magic is that of another kind of kernel");
  *handle = new Binary{library, currentDevice, image, {image, bytes}};
  return ACL_SUCCESS;
}

aclError aclrtBinaryUnLoad(aclrtBinHandle handle) {
  ENTER();
  auto* binary = static_cast<Binary*>(handle);
  if (binary->device != currentDevice) return fail(ACL_ERROR_INVALID_PARAM, "loaded on another device");
  binary->isLoaded = false;
  return ACL_SUCCESS;
}

aclError aclrtBinaryGetFunction(const aclrtBinHandle handle, const char* name, aclrtFuncHandle* function) {
  ENTER();
  if (!isIdling && !dlsym(static_cast<Binary*>(handle)->library, ("exported_" + std::string(name)).c_str()))
    return fail(ACL_ERROR_INVALID_PARAM, dlerror());
  *function = handle;
  return ACL_SUCCESS;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t blocks, aclrtStream handle,
                                       aclrtLaunchKernelCfg*, void* arguments, size_t bytes, aclrtPlaceHolderInfo* placeholders,
                                       size_t count) {
  ENTER();
  auto* binary = static_cast<Binary*>(function);
  auto* stream = static_cast<Stream*>(handle);
  if (!stream || stream->device != currentDevice) return fail(ACL_ERROR_RT_STREAM_CONTEXT, "not this device's stream");
  if (binary->device != currentDevice) return fail(ACL_ERROR_INVALID_PARAM, "loaded on another device");
  if (blocks < 1 || blocks > 65535) return fail(ACL_ERROR_INVALID_PARAM, "the block count is out of range");
  if (binary->image.compare(0, std::string::npos, binary->callersImage, binary->image.size()))
    return fail(ACL_ERROR_INVALID_PARAM, "the binary's buffer was freed");
  std::string copy(static_cast<char*>(arguments), bytes);
  aclrtPlaceHolderInfo table = count ? *placeholders : aclrtPlaceHolderInfo{0, uint32_t(bytes)};
  if (count > 1 || table.dataOffset > bytes || table.addrOffset + 8 > table.dataOffset)
    return fail(ACL_ERROR_INVALID_PARAM, "the placeholder is out of range");
  if (!isIdling) stream->submit([=] { run(*binary, blocks, copy, table, *stream); });
  return ACL_SUCCESS;
}
