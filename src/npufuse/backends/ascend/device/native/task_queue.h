// Puts launches on torch_npu's task queue, where they keep their order among its own ops and the host need not wait.
//
// The queue's thread runs them while a thread that waits for it may hold the GIL, so nothing here calls Python. No
// vendor header is needed either: shim.py looks each function up and passes its address.
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>

namespace {

struct Device {  // c10::Device
  int8_t type, index;
};

struct Stream {  // c10::Stream
  Device device;
  int64_t id;
};

struct Placeholder {  // aclrtPlaceHolderInfo
  uint32_t addressOffset, dataOffset;
};

struct Vendor {  // torch_npu's functions, then CANN's.
  void (*enqueue)(const std::string& name, const std::function<int()>& task, bool waits);
  Stream (*currentStream)(const void* unused, Device);
  void* (*handleOf)(const Stream*, bool drainsQueue);
  int (*launch)(void* function, uint32_t blocks, void* stream, void* options, void* arguments, size_t bytes,
                Placeholder*, size_t placeholders);
  int (*captureStatus)(void* stream, int* status, void** graph);
  int (*streamStatus)(void* stream, int* status);
} vendor;

constexpr int64_t EXTERNAL_STREAM = 1 << 30;  // The bit of its id that marks a stream which another library made.

bool mayBeCaptured(void* stream) {
  int status = 0;
  void* graph = nullptr;
  return vendor.captureStatus(stream, &status, &graph) || status;
}

bool isIdle(void* stream) {
  int status = 1;
  return !mayBeCaptured(stream) && !vendor.streamStatus(stream, &status) && !status;
}

// A loaded kernel, and what may still be using it.
struct Kernel {
  void* function;
  std::string name;
  Device device;
  std::atomic<int> queued{0};
  // A graph can be replayed at any time, and an external stream may be gone when we would ask whether it is idle.
  std::atomic<bool> staysLoaded{false};
  std::mutex mutex;
  std::set<void*> streams;
};

struct Launch {
  Kernel* kernel;
  uint32_t blocks;
  void* stream;
  std::string arguments;
  uint32_t tableOffset;

  int operator()() {
    Placeholder table{tableOffset - 8, tableOffset};
    bool hasTable = tableOffset < arguments.size();
    int code = vendor.launch(kernel->function, blocks, stream, nullptr, arguments.data(), arguments.size(),
                             hasTable ? &table : nullptr, hasTable);
    if (code) return code;  // Another call into CANN could replace its message.
    if (!kernel->staysLoaded && mayBeCaptured(stream)) kernel->staysLoaded = true;
    {
      std::lock_guard<std::mutex> held(kernel->mutex);
      kernel->streams.insert(stream);
    }
    --kernel->queued;
    return 0;
  }
};

}  // namespace

extern "C" {

void npufuse_connect(const Vendor* functions) { vendor = *functions; }

Kernel* npufuse_new_kernel(void* function, const char* name, int deviceType, int deviceIndex) {
  return new Kernel{function, name, {int8_t(deviceType), int8_t(deviceIndex)}};
}

// A table of jobs may follow the arguments, from `tableOffset` on. Returns torch_npu's error, if it raised one.
const char* npufuse_launch(Kernel* kernel, uint32_t blocks, const char* arguments, size_t bytes, uint32_t tableOffset) {
  try {
    Stream stream = vendor.currentStream(nullptr, kernel->device);
    if (stream.id & EXTERNAL_STREAM) kernel->staysLoaded = true;
    ++kernel->queued;
    void* handle = vendor.handleOf(&stream, false);
    vendor.enqueue(kernel->name, Launch{kernel, blocks, handle, {arguments, bytes}, tableOffset}, false);
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

// For a kernel that will not be launched again. Deletes it and returns true if the device is done with it. Never waits.
bool npufuse_release(Kernel* kernel) {
  if (kernel->queued || kernel->staysLoaded) return false;
  for (void* stream : kernel->streams)
    if (!isIdle(stream)) return false;
  delete kernel;
  return true;
}
}
