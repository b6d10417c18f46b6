// Allocation and copies.
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "virtual.h"

using namespace npu;

std::map<uintptr_t, Allocation>& npu::allocations = *new std::map<uintptr_t, Allocation>;

static aclError allocate(void** pointer, size_t bytes, int device) {
  if (posix_memalign(pointer, 512, bytes)) return fail(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory");
  if (!isIdling) memset(*pointer, 0xff, bytes);  // NaN in every float type.
  allocations[reinterpret_cast<uintptr_t>(*pointer)] = {bytes, device};
  return ACL_SUCCESS;
}

static const Allocation* find(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  auto& [start, allocation] = *--next;
  return address < start + allocation.bytes ? &allocation : nullptr;
}

aclError aclrtMalloc(void** pointer, size_t bytes, aclrtMemMallocPolicy) {
  ENTER();
  if (currentDevice < 0) return fail(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no device");
  return allocate(pointer, bytes, currentDevice);
}

aclError aclrtMallocAlign32(void** pointer, size_t bytes, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(pointer, bytes, policy);
}

aclError aclrtMallocHost(void** pointer, size_t bytes) {
  ENTER();
  return allocate(pointer, bytes, -1);
}

aclError aclrtFree(void* pointer) {
  ENTER();
  if (!allocations.erase(reinterpret_cast<uintptr_t>(pointer))) return fail(ACL_ERROR_INVALID_PARAM, "not allocated");
  free(pointer);
  return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* pointer) { return aclrtFree(pointer); }

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* available, size_t* total) {
  *available = *total = size_t{8} << 30;
  return ACL_SUCCESS;
}

aclError aclrtPointerGetAttributes(const void* pointer, aclrtPtrAttributes* attributes) {
  ENTER();
  const Allocation* found = find(pointer);
  *attributes = {};
  if (!found) attributes->location.type = ACL_MEM_LOCATION_TYPE_UNREGISTERED;
  else if (found->device >= 0) attributes->location = {uint32_t(found->device), ACL_MEM_LOCATION_TYPE_DEVICE};
  return ACL_SUCCESS;
}

// As on a device, this waits for no stream.
aclError aclrtMemcpy(void* target, size_t, const void* source, size_t bytes, aclrtMemcpyKind) {
  ENTER();
  TRY(checkNoCapture(__func__));
  memmove(target, source, bytes);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* target, size_t, const void* source, size_t bytes, aclrtMemcpyKind, aclrtStream handle) {
  // torch_npu calls this from its queue's thread, so the delay keeps the copy in that queue.
  std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(setting("copy_milliseconds", "0"))));
  ENTER();
  auto* stream = static_cast<Stream*>(handle);
  stream->submit([=] { memmove(target, source, bytes); });
  if (!find(source) || !find(target)) stream->runUntil(stream->submitted);  // Pageable memory is copied at once.
  return ACL_SUCCESS;
}
