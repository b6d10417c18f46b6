// Barriers, the flags between pipes, and the flags between the cores of a mixed block.
#include "machine.h"

namespace sim {
namespace {

constexpr int CUBE_RESERVED_IDS = 3;  // A TPipe on a cube core keeps these M_MTE1 flags set for as long as it lives.
constexpr size_t CROSS_CORE_COUNT = 15;

pipe_t sender(HardEvent event) { return pipe_t(int(event) >> 4); }
pipe_t receiver(HardEvent event) { return pipe_t(int(event) & 15); }

void requirePipe(pipe_t pipe) {
  bool cubeOnly = pipe == PIPE_MTE1 || pipe == PIPE_M || pipe == PIPE_FIX;
  if (onCube() ? pipe == PIPE_V : cubeOnly) fail("core", "this kind of core has no %s pipe", PIPE_NAMES[pipe]);
}

Event& stateOf(HardEvent event) {
  requirePipe(sender(event));
  requirePipe(receiver(event));
  return machine().core->events[sender(event)][receiver(event)];
}

[[noreturn]] void failFlag(int from, int to, int id, const char* problem) {
  fail("flag", "%s_%s flag %d %s", PIPE_NAMES[from], PIPE_NAMES[to], id, problem);
}

// What is certain once everything issued so far on `pipe` has finished.
Clock drained(const Core& core, int pipe) {
  Clock clock = core.known[pipe];
  clock.finished[core.index][pipe] = machine().now;
  clock.time = std::max(clock.time, core.doneAt[pipe]);
  return clock;
}

// The scalar unit issues every instruction, so whatever it has waited for comes before all that follow.
void learn(Core& core, int pipe, const Clock& clock) {
  if (pipe != PIPE_S) return core.known[pipe].join(clock);
  for (Clock& known : core.known) known.join(clock);
}

int lowestFreeId(HardEvent event) {
  int id = __builtin_ctz(~stateOf(event).allocated);
  if (id >= EVENT_IDS) failFlag(sender(event), receiver(event), id, "does not exist, and all 8 ids are taken");
  return id;
}

void requireCrossCore(int id) {
  if (!machine().mixed) fail("cross-core", "only a __mix__ kernel has these flags");
  requireField("the flag id", id, 0, CROSS_CORE_IDS - 1);
}

bool arePartners(const Core& one, const Core& other) { return (one.index == CUBE) != (other.index == CUBE); }

}  // namespace

void resetSynchronisation(Core& core) {
  for (Clock& clock : core.known)
    for (auto& pipes : clock.finished) std::fill_n(pipes, PIPES, machine().now);
  for (int pipe = 0; pipe < PIPES; pipe++) core.known[pipe].time = core.idleFrom[pipe] = core.doneAt[pipe] = 0;
  for (auto& events : core.events)
    for (Event& event : events) event.allocated = event.set = 0;
  for (auto& flags : core.signals)
    for (auto& signals : flags) signals.clear();
}

void issue(const char* call, pipe_t pipe) {
  Machine& m = machine();
  m.call = call;
  m.pipe = pipe;
  requirePipe(pipe);
  m.core->issued[pipe] = ++m.now;
  m.counts.vector_instructions += pipe == PIPE_V;
  // The scalar unit is in order with itself, but with no other pipe.
  if (pipe == PIPE_S) m.known().finished[m.core->index][PIPE_S] = m.now;
}

void failRace(bool writing, bool otherWrote, int otherPipe, const char* memory, uint64_t address) {
  int pipe = machine().pipe;
  const char *verb = writing ? "writes" : "reads", *otherVerb = otherWrote ? "writing" : "reading";
  if (pipe == otherPipe)
    fail("barrier", "it %s %s at %#lx, which an earlier instruction may still be %s; it needs PipeBarrier<PIPE_%s>",
         verb, memory, address, otherVerb, PIPE_NAMES[pipe]);
  fail("event", "it %s %s at %#lx, which %s may still be %s; it needs the event %s_%s", verb, memory, address,
       PIPE_NAMES[otherPipe], otherVerb, PIPE_NAMES[otherPipe], PIPE_NAMES[pipe]);
}

void barrier(pipe_t pipe) {
  Core& core = enter("PipeBarrier");
  if (pipe == PIPE_S) fail("barrier", "the scalar pipe has no barrier");
  if (pipe != PIPE_ALL) {
    requirePipe(pipe);
    core.known[pipe] = drained(core, pipe);
    return;
  }
  for (int each = 0; each < PIPES; each++) learn(core, PIPE_S, drained(core, each));
}

int takeEvent(HardEvent event) {
  int id = lowestFreeId(event);
  stateOf(event).allocated |= 1u << id;
  return id;
}

void returnEvent(HardEvent event, int id) {
  requireField("the event id", id, 0, EVENT_IDS - 1);
  Event& state = stateOf(event);
  if (!(state.allocated >> id & 1)) failFlag(sender(event), receiver(event), id, "was not allocated");
  state.allocated &= ~(1u << id);
}

void raiseFlag(HardEvent event, int id) {
  requireField("the event id", id, 0, EVENT_IDS - 1);
  Event& state = stateOf(event);
  if (state.set >> id & 1) failFlag(sender(event), receiver(event), id, "is already set");
  state.set |= 1u << id;
  state.clocks[id] = drained(*machine().core, sender(event));
}

void awaitFlag(HardEvent event, int id) {
  requireField("the event id", id, 0, EVENT_IDS - 1);
  Event& state = stateOf(event);
  if (!(state.set >> id & 1)) failFlag(sender(event), receiver(event), id, "was not set, so the core hangs");
  state.set &= ~(1u << id);
  learn(*machine().core, receiver(event), state.clocks[id]);
}

int fetchEvent(HardEvent event) { return enter("FetchEventID"), lowestFreeId(event); }
int allocEvent(HardEvent event) { return enter("AllocEventID"), takeEvent(event); }
void releaseEvent(HardEvent event, int id) { enter("ReleaseEventID"), returnEvent(event, id); }
void setFlag(HardEvent event, int id) { enter("SetFlag"), raiseFlag(event, id); }
void waitFlag(HardEvent event, int id) { enter("WaitFlag"), awaitFlag(event, id); }

void reserveCubeFlags() {
  for (int id = 0; id < CUBE_RESERVED_IDS; id++) raiseFlag(HardEvent::M_MTE1, takeEvent(HardEvent::M_MTE1));
}

void requireFlagsMatched() {
  Core& core = *machine().core;
  if (onCube() && core.pipeObject)
    for (int id = 0; id < CUBE_RESERVED_IDS; id++) awaitFlag(HardEvent::M_MTE1, id);
  for (int from = 0; from < PIPES; from++)
    for (int to = 0; to < PIPES; to++)
      if (unsigned set = core.events[from][to].set)
        failFlag(from, to, __builtin_ctz(set), "is still set, and would leak into the next kernel");
}

void setCrossCoreFlag(pipe_t pipe, int id) {
  Core& core = enter("CrossCoreSetFlag");
  requireCrossCore(id);
  if (pipe == PIPE_S || pipe == PIPE_ALL) fail("cross-core", "neither PIPE_S nor PIPE_ALL can set such a flag");
  requirePipe(pipe);
  machine().now++;  // The scheduler tells progress by the tick.
  for (Core& other : machine().cores) {
    if (!arePartners(core, other)) continue;
    auto& signals = other.signals[core.index][id];
    if (signals.size() == CROSS_CORE_COUNT) fail("cross-core", "flag %d may be set 16 times with no answer", id);
    signals.push_back(drained(core, pipe));
  }
}

void waitCrossCoreFlag(int id) {
  Core& core = enter("CrossCoreWaitFlag");
  requireCrossCore(id);
  for (Core& other : machine().cores) {
    if (!arePartners(core, other)) continue;
    auto& signals = core.signals[other.index][id];
    while (signals.empty()) suspend();
    learn(core, PIPE_S, signals.front());
    signals.erase(signals.begin());
  }
}

void requireCrossCoreFlagsMatched() {
  for (Core& core : machine().cores) {
    machine().core = &core;
    enter("the kernel's end");
    for (auto& flags : core.signals)
      for (int id = 0; id < CROSS_CORE_IDS; id++)
        if (!flags[id].empty()) fail("cross-core", "flag %d is still set, and would leak into the next kernel", id);
  }
}

}  // namespace sim
