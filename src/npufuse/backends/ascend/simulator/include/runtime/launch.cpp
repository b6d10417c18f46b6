// Runs a launch block by block, and reports the first broken rule.
#include <stdarg.h>
#include <stdio.h>

#include <memory>

#include "machine.h"

namespace sim {
namespace {

struct Failure {};

constexpr size_t STACK_BYTES = 1 << 20;

// The pointer is the cheap one to reach, since it has no destructor to register.
thread_local Machine* current = nullptr;
thread_local std::unique_ptr<Machine> owned;

void runCore() {
  Machine& m = machine();
  try {
    m.kernel(static_cast<const char*>(m.launch->arguments));
    enter("the kernel's end");
    closeQueues();
    requireFlagsMatched();
  } catch (const Failure&) {
    m.failed = true;
  }
  if (NpufuseTiming* timing = m.launch->timing)
    for (double end : m.core->doneAt) timing->cycles[m.block] = std::max(timing->cycles[m.block], end);
  m.core->done = true;
}

void reset(Core& core, int index) {
  core.index = index;
  core.buffers.clear();
  core.queues.clear();
  core.pipeObject = nullptr;
  core.done = false;
  for (Memory& memory : core.memories) memory.used = 0;
  resetSynchronisation(core);
}

// Each core runs until it has to wait, which lets a sender get as far ahead as it ever could.
void runMixedBlock(Machine& m) {
  for (int index = 0; index < CORES; index++) {
    Core& core = m.cores[index];
    reset(core, index);
    core.stack.resize(STACK_BYTES);
    getcontext(&core.context);
    core.context.uc_stack = {};
    core.context.uc_stack.ss_sp = core.stack.data();
    core.context.uc_stack.ss_size = STACK_BYTES;
    core.context.uc_link = &m.scheduler;
    makecontext(&core.context, runCore, 0);
  }
  for (bool waiting = true; waiting;) {
    Tick before = m.now;
    waiting = false;
    for (int index : {CUBE, 0, 1}) {
      if (m.cores[index].done) continue;
      m.core = &m.cores[index];
      swapcontext(&m.scheduler, &m.core->context);
      if (m.failed) return;
      waiting |= !m.core->done;
    }
    if (waiting && m.now == before) {
      m.core = std::find_if(m.cores, m.cores + CORES, [](const Core& core) { return !core.done; });
      enter("CrossCoreWaitFlag");
      fail("cross-core", "no core will ever set this flag, so the kernel hangs");
    }
  }
  requireCrossCoreFlagsMatched();
}

void runBlocks(Machine& m, size_t argumentBytes) {
  const Launch& launch = *m.launch;
  enter("the launch");
  if (launch.blocks < 1 || launch.blocks > 65535) fail("launch", "%u blocks is not from 1 to 65535", launch.blocks);
  if (launch.argumentBytes != argumentBytes)
    fail("launch", "the kernel takes %zu bytes of arguments, not %zu", argumentBytes, launch.argumentBytes);
  openGlobalMemory(launch);
  for (; m.block < int(launch.blocks) && !m.failed; m.block++) {
    uint64_t before = m.counts.bytes_read + m.counts.bytes_written;
    if (m.mixed) {
      runMixedBlock(m);
    } else {
      reset(*m.core, 0);
      runCore();
    }
    if (m.counts.work) m.counts.work[m.block] = m.counts.bytes_read + m.counts.bytes_written - before;
  }
}

}  // namespace

Machine& machine() { return *current; }

void fail(const char* rule, const char* format, ...) {
  Machine& m = machine();
  char detail[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(detail, sizeof detail, format, arguments);
  va_end(arguments);
  const char* core = !m.mixed ? "core" : onCube() ? "cube core" : "vector core";
  snprintf(m.launch->message, m.launch->messageSize, "%s: %s on %s %ld: %s", rule, m.call, core, blockIndex(), detail);
  throw Failure{};
}

void requireField(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) fail("field", "%s is %ld, and must be from %ld to %ld", name, value, low, high);
}

Core& enter(const char* call) {
  Machine& m = machine();
  m.call = call;
  return *m.core;
}

void suspend() { swapcontext(&machine().core->context, &machine().scheduler); }

int run(void (*kernel)(const char*), size_t argumentBytes, bool mixed, const Launch& launch) {
  if (!current || current->now > UINT32_MAX / 2) {
    owned = std::make_unique<Machine>();
    current = owned.get();
  }
  Machine& m = machine();
  m.kernel = kernel;
  m.launch = &launch;
  m.mixed = mixed;
  m.failed = false;
  m.block = 0;
  m.core = &m.cores[0];
  m.counts = {};
  m.counts.work = launch.counts ? launch.counts->work : nullptr;
  try {
    runBlocks(m, argumentBytes);
  } catch (const Failure&) {
    m.failed = true;
  }
  m.history.clear();
  if (launch.counts) *launch.counts = m.counts;
  return m.failed;
}

bool onCube() { return machine().core->index == CUBE; }
int64_t subBlockIndex() { return onCube() ? 0 : machine().core->index; }
int64_t blockIndex() { return machine().mixed && !onCube() ? 2 * machine().block + subBlockIndex() : machine().block; }
int64_t blockCount() { return machine().launch->blocks; }

}  // namespace sim
