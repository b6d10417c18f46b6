// Devices, error reporting, and the functions through which tests steer and watch the virtual NPU.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "acl/acl_op_compiler.h"
#include "virtual.h"

namespace npu {

// Shared state is never destroyed, because torch_npu calls in from its own destructors.
std::recursive_mutex& mutex = *new std::recursive_mutex;
thread_local int currentDevice = -1;
bool isIdling = false;

static auto& calls = *new std::map<std::string, int>;
static thread_local std::string recentError;
static bool active[DEVICES];

// The settings lie in the file that VIRTUAL_NPU_SETTINGS names, so that they also reach the processes that a test starts.
struct Setting {
  char name[32], value[224];
};

static Setting& find(const std::string& name) {
  static Setting* settings = [] {
    constexpr size_t bytes = 32 * sizeof(Setting);
    const char* path = getenv("VIRTUAL_NPU_SETTINGS");
    int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : memfd_create("settings", MFD_CLOEXEC);
    if (ftruncate(file, bytes)) abort();
    return static_cast<Setting*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }();
  Setting* entry = settings;
  while (*entry->name && name != entry->name) ++entry;
  return *entry;
}

std::string setting(const std::string& name, const std::string& otherwise) {
  std::lock_guard held(mutex);
  return *find(name).value ? find(name).value : otherwise;
}

aclError fail(aclError code, const std::string& message) {
  recentError = message;
  return code;
}

aclError enter(const char* function) {
  std::lock_guard held(mutex);
  ++calls[function];
  if (setting("failing") != function) return ACL_SUCCESS;
  return fail(std::stoi(setting("error_code", "507000")), std::string("EE9999: injected into ") + function);
}

}  // namespace npu

using namespace npu;

extern "C" void virtualSet(const char* name, const char* value) {
  std::lock_guard held(mutex);
  Setting& entry = find(name);
  snprintf(entry.name, sizeof entry.name, "%s", name);
  snprintf(entry.value, sizeof entry.value, "%s", value);
}

// Unlike a setting, this leaves the process that tests new kernels as it is.
extern "C" void virtualIdle(bool value) { isIdling = value; }

extern "C" int virtualCalls(const char* function) {
  std::lock_guard held(mutex);
  return calls[function];
}

static std::atomic<int> ops;
extern "C" void virtualCountOp() { ++ops; }
extern "C" int virtualOps() { return ops + virtualCalls("aclnnInplaceCopy"); }

const char* aclGetRecentErrMsg() {
  static thread_local std::string reported;
  reported = std::move(recentError);
  recentError.clear();
  return reported.empty() ? nullptr : reported.c_str();
}

const char* aclrtGetSocName() {
  static thread_local std::string name;
  name = setting("chip", "Ascend910B3");
  return enter(__func__) ? nullptr : name.c_str();
}

aclError aclsysGetCANNVersion(aclCANNPackageName, aclCANNPackageVersion* version) {
  strcpy(version->version, "8.5.0");
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = DEVICES;
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
  ENTER();
  if (device < 0 || device >= DEVICES) return fail(ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
  active[currentDevice = device] = true;
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* device) {
  if (currentDevice < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *device = currentDevice;
  return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  if (currentDevice < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *context = &active[currentDevice];
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) { return aclrtSetDevice(static_cast<bool*>(context) - active); }

aclError aclrtGetPrimaryCtxState(int32_t device, uint32_t*, int32_t* isActive) {
  *isActive = active[device];
  return ACL_SUCCESS;
}

// The two devices differ, so that a core count taken from the wrong one shows.
aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value) {
  ENTER();
  int cubeCores = device == 0 ? 20 : 24;
  *value = attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM ? 2 * cubeCores : cubeCores;
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t device, aclDeviceInfo info, int64_t* value) {
  bool vector = info == ACL_DEVICE_INFO_VECTOR_CORE_NUM;
  return aclrtGetDeviceInfo(device, vector ? ACL_DEV_ATTR_VECTOR_CORE_NUM : ACL_DEV_ATTR_CUBE_CORE_NUM, value);
}

aclError aclrtDeviceCanAccessPeer(int32_t* can, int32_t, int32_t) {
  *can = 1;
  return ACL_SUCCESS;
}

// torch_npu asks only whether ops are compiled just in time, and on A2 and A3 they are not.
size_t aclGetCompileoptSize(aclCompileOpt) { return sizeof "disable"; }

aclError aclGetCompileopt(aclCompileOpt, char* value, size_t) {
  strcpy(value, "disable");
  return ACL_SUCCESS;
}
