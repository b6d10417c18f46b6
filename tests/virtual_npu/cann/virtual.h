// What the parts of the virtual NPU share. Device memory is host memory, and a stream is a list of closures that runs
// only when somebody waits for it: the latest schedule that a device may choose, so a missing wait always shows.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "acl/acl.h"

namespace npu {

constexpr int DEVICES = 2;

using Task = std::function<void()>;

struct Stream;

struct Graph {
  std::deque<Task> tasks;
  std::set<Stream*> open;  // The streams with tasks after their last event.
};

struct Stream {
  int device;
  std::deque<Task> tasks;
  uint64_t submitted = 0, finished = 0;
  Graph* graph = nullptr;  // Takes the tasks while the stream is being captured.

  void submit(Task task);
  void runUntil(uint64_t position);
};

struct Allocation {
  size_t bytes;
  int device;  // -1 for pinned host memory.
};

extern std::recursive_mutex& mutex;
extern std::map<uintptr_t, Allocation>& allocations;
extern thread_local int currentDevice;
// The rule that a kernel broke. As on a device, that stops every stream of this process there, for good.
extern std::map<int, std::string>& faults;

// While this is set, nothing is computed and new memory is not touched, so a large model costs only the host's time.
extern bool isIdling;

// What a test has set with `virtualSet`, or `otherwise`.
std::string setting(const std::string& name, const std::string& otherwise = "");
aclError fail(aclError code, const std::string& message);
// Counts the call, and returns the error that a test has injected into it, if any.
aclError enter(const char* function);
// Allocating or waiting while a graph is captured spoils the graph, unless this thread has opted out.
aclError checkNoCapture(const char* function);

}  // namespace npu

#define TRY(call) \
  if (aclError error = (call)) return error
#define ENTER()                    \
  std::lock_guard held(npu::mutex); \
  TRY(npu::enter(__func__))
