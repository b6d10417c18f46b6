// Streams, events and captured graphs.
#include <utility>
#include <vector>

#include "virtual.h"

using namespace npu;

namespace {

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  Graph* graph = nullptr;  // The one that was being captured when it was recorded.

  void complete() const {
    if (stream) stream->runUntil(position);
  }
};

auto& streams = *new std::vector<Stream*>;
thread_local aclmdlRICaptureMode captureMode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

}  // namespace

std::map<int, std::string>& npu::faults = *new std::map<int, std::string>;

void Stream::submit(Task task) {
  if (graph) {
    graph->open.insert(this);
    return graph->tasks.push_back(std::move(task));
  }
  tasks.push_back(std::move(task));
  ++submitted;
}

void Stream::runUntil(uint64_t position) {
  while (finished < position) {
    Task task = std::move(tasks.front());
    tasks.pop_front();
    ++finished;
    if (!faults.count(device)) task();
  }
}

aclError npu::checkNoCapture(const char* function) {
  for (Stream* stream : streams)
    if (stream->graph && captureMode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED)
      return fail(ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, std::string(function) + " while a graph is being captured");
  return ACL_SUCCESS;
}

aclError aclrtCreateStream(aclrtStream* stream) {
  ENTER();
  *stream = streams.emplace_back(new Stream{currentDevice});
  return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }

aclError aclrtSynchronizeStream(aclrtStream handle) {
  ENTER();
  TRY(checkNoCapture(__func__));
  auto* stream = static_cast<Stream*>(handle);
  if (stream->graph) return fail(ACL_ERROR_RT_STREAM_CAPTURED, "this stream is being captured");
  stream->runUntil(stream->submitted);
  return faults.count(stream->device) ? fail(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, faults[stream->device]) : ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) { return aclrtSynchronizeStream(stream); }

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus* status) {
  ENTER();
  bool isBusy = setting("streams") == "stay busy" && !static_cast<Stream*>(stream)->tasks.empty();
  *status = isBusy ? ACL_STREAM_STATUS_NOT_READY : ACL_STREAM_STATUS_COMPLETE;
  return isBusy ? ACL_SUCCESS : aclrtSynchronizeStream(stream);
}

aclError aclrtSynchronizeDevice() {
  ENTER();
  for (Stream* stream : streams)
    if (stream->device == currentDevice) TRY(aclrtSynchronizeStream(stream));
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return aclrtSynchronizeDevice(); }

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  *event = new Event;
  return ACL_SUCCESS;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) { return aclrtCreateEventWithFlag(event, flag); }

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  ENTER();
  auto* stream = static_cast<Stream*>(handle);
  *static_cast<Event*>(event) = {stream, stream->submitted, stream->graph};
  if (stream->graph) stream->graph->open.erase(stream);
  return ACL_SUCCESS;
}

// Waiting for an event of a graph makes the stream a branch of that graph.
aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
  ENTER();
  auto* stream = static_cast<Stream*>(handle);
  Event recorded = *static_cast<Event*>(event);
  if (stream->graph && !recorded.graph) return fail(ACL_ERROR_RT_CAPTURE_DEPENDENCY, "the event is outside the graph");
  if (recorded.graph) stream->graph = recorded.graph;
  stream->submit([recorded] { recorded.complete(); });
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  ENTER();
  static_cast<Event*>(event)->complete();
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return aclrtSynchronizeEvent(event);
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  ENTER();
  std::swap(*mode, captureMode);
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  ENTER();
  static_cast<Stream*>(stream)->graph = new Graph;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* graph) {
  std::lock_guard held(mutex);
  Graph* captured = static_cast<Stream*>(stream)->graph;
  *status = captured ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  if (graph) *graph = captured;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream handle, aclmdlRI* result) {
  ENTER();
  Graph* graph = static_cast<Stream*>(handle)->graph;
  *result = graph;
  for (Stream* stream : streams)
    if (stream->graph == graph) stream->graph = nullptr;
  graph->open.erase(static_cast<Stream*>(handle));
  return graph->open.empty() ? ACL_SUCCESS : fail(ACL_ERROR_RT_STREAM_UNJOINED, "a branch has not been joined");
}

aclError aclmdlRIGetId(aclmdlRI graph, uint32_t* id) {
  *id = reinterpret_cast<uintptr_t>(graph);
  return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  ENTER();
  for (const Task& task : static_cast<Graph*>(graph)->tasks) static_cast<Stream*>(stream)->submit(task);
  return ACL_SUCCESS;
}
