// Calls back before PyTorch's own C++ records an event, or makes a stream or the host wait.
//
// Autograd, `torch.Event`, `torch.Stream` and `torch.accelerator` all do that through the virtual functions of one
// object, the device type's `DeviceGuardImplInterface`. That object gets a copy of its virtual table with hooks in it.
#include <algorithm>
#include <cstdint>
#include <stdexcept>

namespace {

// Each hooked function takes at most five integers or pointers, `this` among them, so one signature passes them all on.
using Method = intptr_t (*)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
constexpr int PREFIX = 2, SLOTS = 64;  // A virtual table starts with an offset and the type's information.

const volatile bool* isArmed;
const char* (*callback)();  // Returns an error's message, or null.
Method originals[5], table[PREFIX + SLOTS];

template <int index> intptr_t hook(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e) {
  if (*isArmed)
    if (const char* error = callback()) throw std::runtime_error(error);
  return originals[index](a, b, c, d, e);
}

}  // namespace

// Hooks up to five methods. Returns false, and changes nothing, unless the object has each of them.
extern "C" bool npufuse_hook(Method** object, const Method* methods, int count, const bool* armed,
                             const char* (*function)()) {
  constexpr Method hooks[] = {hook<0>, hook<1>, hook<2>, hook<3>, hook<4>};
  std::copy_n(*object - PREFIX, PREFIX + SLOTS, table);
  for (int index = 0; index < count; ++index) {
    Method* slot = std::find(table + PREFIX, table + PREFIX + SLOTS, methods[index]);
    if (slot == table + PREFIX + SLOTS) return false;
    originals[index] = *slot;
    *slot = hooks[index];
  }
  isArmed = armed;
  callback = function;
  *object = table + PREFIX;
  return true;
}
