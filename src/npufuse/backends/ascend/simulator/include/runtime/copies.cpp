// Transfers between global memory and the unified buffer, and the scalar unit's accesses.
#include "numbers.h"

namespace sim {
namespace {

void requireRows(const DataCopyParams& rows) {
  requireField("blockCount", rows.blockCount, 1, 4095);
  requireField("blockLen", rows.blockLen, 1, 65535);
}

void requireRows(Type type, const DataCopyExtParams& rows, int64_t localGap) {
  requireField("blockCount", rows.blockCount, 1, 4095);
  requireField("blockLen", rows.blockLen, 1, 2097151);
  requireField("the gap in UB", localGap, 0, 65535);
  requireField("rsv", rows.rsv, 0, 0);
  if (rows.blockLen % sizeOf(type)) fail("field", "blockLen %u is not a whole number of elements", rows.blockLen);
}

// Lengths and steps are in bytes.
struct Rows {
  int64_t count, length, localStep, globalStep;

  // Rows that adjoin on both sides are one run, which is far cheaper to keep a history of.
  Rows joined() const { return localStep == length && globalStep == length ? Rows{1, count * length, 0, 0} : *this; }
};

// Each row starts `left` bytes into a slot of `slot` bytes. The rest of the slot is `filler`, or undefined.
void load(const Local& dst, uint64_t src, Rows rows, int64_t left, int64_t slot, const void* filler) {
  Operand local(dst);
  machine().counts.transfers++;
  if (slot == rows.length) rows = rows.joined(), slot = rows.length;
  timeTransfer(rows.count, rows.length);
  int64_t size = sizeOf(dst.type);
  for (int64_t row = 0; row < rows.count; row++) {
    int64_t at = row * rows.localStep;
    local.write(at, slot);
    readGlobal(src + row * rows.globalStep, rows.length, local.data + at + left, local.undefined + at + left);
    for (auto [begin, end] : {std::pair{at, at + left}, std::pair{at + left + rows.length, at + slot}}) {
      memset(local.undefined + begin, filler ? 0 : 0xFF, end - begin);
      for (; filler && begin < end; begin += size) memcpy(local.data + begin, filler, size);
    }
  }
}

void store(uint64_t dst, const Local& src, Rows rows) {
  Operand local(src);
  machine().counts.transfers++;
  rows = rows.joined();
  timeTransfer(rows.count, rows.length);
  for (int64_t row = 0; row < rows.count; row++) {
    int64_t at = row * rows.localStep;
    local.read(at, rows.length);
    local.requireDefined(at, rows.length);
    writeGlobal(dst + row * rows.globalStep, rows.length, local.data + at);
  }
}

Operand element(const char* call, const Local& tensor) {
  issue(call, PIPE_S);
  machine().counts.scalar_accesses++;
  return Operand(tensor, UB, sizeOf(tensor.type));
}

}  // namespace

DataCopyParams wholeBlocks(Type type, int64_t count) {
  enter("DataCopy");
  if (count * sizeOf(type) % BLOCK)
    fail("round-down", "%ld bytes would be silently rounded down to a multiple of 32", count * sizeOf(type));
  requireField("the length in blocks", count * sizeOf(type) / BLOCK, 1, 65535);
  return {1, uint16_t(count * sizeOf(type) / BLOCK), 0, 0};
}

void copyIn(const Local& dst, uint64_t src, const DataCopyParams& rows) {
  issue("DataCopy", PIPE_MTE2);
  requireRows(rows);
  int64_t length = rows.blockLen * BLOCK;
  load(dst, src, {rows.blockCount, length, length + rows.dstStride * BLOCK, length + rows.srcStride * BLOCK}, 0, length,
       nullptr);
}

void copyOut(uint64_t dst, const Local& src, const DataCopyParams& rows) {
  issue("DataCopy", PIPE_MTE3);
  requireRows(rows);
  int64_t length = rows.blockLen * BLOCK;
  store(dst, src, {rows.blockCount, length, length + rows.srcStride * BLOCK, length + rows.dstStride * BLOCK});
}

void copyLocal(const Local& dst, const Local& src, const DataCopyParams& rows) {
  issue("DataCopy", PIPE_V);
  requireRows(rows);
  Operand to(dst), from(src);
  int64_t length = rows.blockLen * BLOCK, last = rows.blockCount - 1;
  int64_t toStep = length + rows.dstStride * BLOCK, fromStep = length + rows.srcStride * BLOCK;
  requireDisjoint(to, last * toStep + length, from, last * fromStep + length);
  timeVector(rows.blockCount * divideUp(length, REPEAT));
  for (int64_t row = 0; row <= last; row++) {
    to.write(row * toStep, length);
    from.read(row * fromStep, length);
    memcpy(to.data + row * toStep, from.data + row * fromStep, length);
    memcpy(to.undefined + row * toStep, from.undefined + row * fromStep, length);
  }
}

void copyInPadded(const Local& dst, uint64_t src, const DataCopyExtParams& rows, const Padding& padding) {
  issue("DataCopyPad", PIPE_MTE2);
  requireRows(dst.type, rows, rows.dstStride);
  int64_t size = sizeOf(dst.type), length = rows.blockLen;
  requireField("leftPadding in bytes", padding.left * size, 0, BLOCK);
  requireField("rightPadding in bytes", padding.right * size, 0, BLOCK);
  if (size == 8 && padding.given) requireField("a 64-bit paddingValue", *(const int64_t*)padding.value, 0, 0);
  int64_t slot = roundUp(length + (padding.left + padding.right) * size, BLOCK);
  // With neither padding, the device ignores the value.
  bool filled = padding.given && (padding.left || padding.right);
  load(dst, src, {rows.blockCount, length, slot + rows.dstStride * BLOCK, length + rows.srcStride}, padding.left * size,
       slot, filled ? padding.value : nullptr);
}

void copyOutPadded(uint64_t dst, const Local& src, const DataCopyExtParams& rows) {
  issue("DataCopyPad", PIPE_MTE3);
  requireRows(src.type, rows, rows.srcStride);
  int64_t length = rows.blockLen;
  store(dst, src, {rows.blockCount, length, roundUp(length, BLOCK) + rows.srcStride * BLOCK, length + rows.dstStride});
}

void getValue(void* value, const Local& tensor, int64_t index) {
  Operand local = element("GetValue", tensor);
  int64_t size = sizeOf(tensor.type);
  local.read(index * size, size);
  local.requireDefined(index * size, size);
  memcpy(value, local.data + index * size, size);
}

void setValue(const void* value, const Local& tensor, int64_t index) {
  Operand local = element("SetValue", tensor);
  int64_t size = sizeOf(tensor.type);
  local.write(index * size, size);
  memcpy(local.data + index * size, value, size);
  memset(local.undefined + index * size, 0, size);
}

}  // namespace sim
