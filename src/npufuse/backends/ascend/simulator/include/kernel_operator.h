// Stands in for the Ascend C header of the same name on the host.
//
// Every kernel compiles these headers, so they only forward to the runtime library, where all the logic is. Templates
// deduce their types as the device's do, which makes a scalar of the wrong type a compile error here too.
#pragma once

#include "sim/cube.h"
#include "sim/instructions.h"
#include "sim/tensors.h"

// Hidden, so that no function of the same name elsewhere in the process takes the kernel's place.
#define __global__ __attribute__((visibility("hidden")))
// The section is how the entry point tells a mixed kernel. Only one cube core with two vector cores is modelled.
#define __mix__(cubes, vectors) SIM_MIX_##cubes##_##vectors
#define SIM_MIX_1_2 __attribute__((section("npufuse_mixed")))
#define ASCEND_IS_AIC (sim::onCube())
#define ASCEND_IS_AIV (!sim::onCube())
#define __vector__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*

extern "C" __attribute__((weak, visibility("hidden"))) const char __start_npufuse_mixed[], __stop_npufuse_mixed[];

namespace sim {

template <class... T> bool isMixed(void (*kernel)(T...)) {
  const char* code = reinterpret_cast<const char*>(kernel);
  return code >= __start_npufuse_mixed && code < __stop_npufuse_mixed;
}

template <class T> T nextArgument(const char*& cursor) {
  static_assert(sizeof(T) == 8, "every kernel parameter must be 8 bytes wide");
  T value;
  __builtin_memcpy(&value, cursor, 8);
  cursor += 8;
  return value;
}

// A constructor, because only braces evaluate arguments from left to right.
struct Invocation {
  template <class... T> Invocation(void (*kernel)(T...), T... arguments) { kernel(arguments...); }
};

template <class... T> void invoke(void (*kernel)(T...), const char* cursor) {
  Invocation{kernel, nextArgument<T>(cursor)...};
}

template <class... T> constexpr size_t argumentBytes(void (*)(T...)) { return 8 * sizeof...(T); }

}  // namespace sim

// Appended to a kernel's source to define the entry point of launch.h.
#define NPUFUSE_SIM_ENTRY(kernel)                                                                                      \
  extern "C" int npufuse_sim_launch(uint32_t blocks, const void* arguments, size_t argument_bytes,                     \
                                    const NpufuseRange* readable, size_t readable_count, const NpufuseRange* writable, \
                                    size_t writable_count, NpufuseCounts* counts, NpufuseTiming* timing,               \
                                    char* message, size_t message_size) {                                              \
    return sim::run([](const char* cursor) { sim::invoke(::kernel, cursor); }, sim::argumentBytes(::kernel),           \
                    sim::isMixed(::kernel),                                                                            \
                    {blocks, arguments, argument_bytes, readable, readable_count, writable, writable_count, counts,    \
                     timing, message, message_size});                                                                  \
  }
