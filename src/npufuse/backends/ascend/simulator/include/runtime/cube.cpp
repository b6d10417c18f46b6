// The cube core, for 16-bit floats: global memory to L1, L1 to L0A and L0B, the product in L0C, and back out.
//
// Matrices on chip are made of 16 by 16 fractals. L0A holds rows of fractals, each fractal row-major. L0B holds rows of
// fractals too, but each is column-major. L0C holds strips of 16 columns, each row-major.
#include "numbers.h"

namespace sim {
namespace {

constexpr int64_t SIDE = 16, FRACTAL = SIDE * SIDE * 2;
constexpr Types FACTORS = setOf(Type::F16, Type::BF16);

void moveFractal(uint8_t* dst, const uint8_t* src, bool transpose) {
  if (!transpose) return void(memcpy(dst, src, FRACTAL));
  for (int64_t i = 0; i < SIDE * SIDE; i++)
    reinterpret_cast<uint16_t*>(dst)[i] = reinterpret_cast<const uint16_t*>(src)[i % SIDE * SIDE + i / SIDE];
}

// A factor as `lines` runs of `depth` floats: the rows of the left one, or the columns of the right one.
struct Factor {
  Factor(const Operand& operand, Type type, int64_t lines, int64_t depth, int64_t lineStep, int64_t depthStep)
      : values(lines * depth), undefined(lines) {
    operand.read(0, divideUp(lines, SIDE) * divideUp(depth, SIDE) * FRACTAL);
    for (int64_t line = 0; line < lines; line++) {
      for (int64_t k = 0; k < depth; k += SIDE) {
        int64_t at = (line / SIDE * lineStep + k / SIDE * depthStep) * FRACTAL + line % SIDE * BLOCK;
        int64_t count = std::min(SIDE, depth - k);
        widen(type, operand.data + at, &values[line * depth + k], count);
        undefined[line] |= anySet(operand.undefined + at, 2 * count);
      }
    }
  }

  std::vector<float> values;
  std::vector<uint8_t> undefined;
};

}  // namespace

void copyInStrips(const Local& dst, uint64_t src, const Nd2NzParams& matrix) {
  issue("DataCopy", PIPE_MTE2);
  requireType(dst.type, FACTORS);
  requireField("ndNum", matrix.ndNum, 1, 4095);
  requireField("nValue", matrix.nValue, 1, 16384);
  requireField("dValue", matrix.dValue, 1, 65535);
  requireField("srcDValue", matrix.srcDValue, 1, 65535);
  requireField("dstNzC0Stride", matrix.dstNzC0Stride, 1, 16384);
  requireField("dstNzNStride", matrix.dstNzNStride, 1, 16384);
  requireField("dstNzMatrixStride", matrix.dstNzMatrixStride, 0, 16384);
  if (matrix.dstNzMatrixStride % SIDE) fail("alignment", "dstNzMatrixStride is not a multiple of 32 bytes");
  Operand to(dst, L1);
  machine().counts.transfers++;
  int64_t strips = divideUp(matrix.dValue, SIDE);
  std::vector<uint8_t> data(strips * BLOCK), undefined(strips * BLOCK);  // The end of the last strip stays zero.
  std::vector<uint8_t> taken(to.room / BLOCK);
  for (int64_t each = 0; each < matrix.ndNum; each++) {
    for (int64_t row = 0; row < matrix.nValue; row++) {
      readGlobal(src + 2 * (each * matrix.srcNdMatrixStride + row * matrix.srcDValue), 2 * matrix.dValue, data.data(),
                 undefined.data());
      for (int64_t strip = 0; strip < strips; strip++) {
        int64_t at = 2 * each * matrix.dstNzMatrixStride;
        at += (strip * matrix.dstNzC0Stride + row * matrix.dstNzNStride) * BLOCK;
        to.write(at, BLOCK);
        if (taken[at / BLOCK]++) fail("overlap", "its strips overlap in L1 at %#lx", to.address + at);
        memcpy(to.data + at, &data[strip * BLOCK], BLOCK);
        memcpy(to.undefined + at, &undefined[strip * BLOCK], BLOCK);
      }
    }
  }
}

void loadFractals(const Local& dst, const Local& src, const LoadData2DParams& fractals) {
  issue("LoadData", PIPE_MTE1);
  requireType(dst.type, FACTORS);
  requireField("repeatTimes", fractals.repeatTimes, 1, 255);
  requireField("sid", fractals.sid, 0, 0);
  requireField("addrMode", fractals.addrMode, 0, 0);
  Operand to(dst, spaceOf(dst) == L0B ? L0B : L0A), from(src, L1);
  for (int64_t repeat = 0; repeat < fractals.repeatTimes; repeat++) {
    int64_t out = repeat * (1 + fractals.dstGap) * FRACTAL;
    int64_t in = (fractals.startIndex + repeat * fractals.srcStride) * FRACTAL;
    to.write(out, FRACTAL);
    from.read(in, FRACTAL);
    moveFractal(to.data + out, from.data + in, fractals.ifTranspose);
    moveFractal(to.undefined + out, from.undefined + in, fractals.ifTranspose);
  }
}

void multiply(const Local& dst, const Local& left, const Local& right, const MmadParams& sizes) {
  issue("Mmad", PIPE_M);
  requireType(dst.type, setOf(Type::F32));
  requireType(left.type, FACTORS);
  requireType(right.type, setOf(left.type));
  if (sizes.m == 1) fail("field", "m = 1 makes the device read L0A as a plain vector, not as fractals");
  requireField("m", sizes.m, 2, 4095);
  requireField("n", sizes.n, 1, 4095);
  requireField("k", sizes.k, 1, 4095);
  requireField("unitFlag, which is not modelled,", sizes.unitFlag, 0, 0);
  requireField("cmatrixSource, which is not modelled,", sizes.cmatrixSource, 0, 0);
  int64_t m = sizes.m, n = sizes.n, k = sizes.k, rows = roundUp(m, SIDE), strips = divideUp(n, SIDE);
  Operand to(dst, L0C, 2 * FRACTAL);
  to.write(0, strips * rows * SIDE * 4);
  Factor a(Operand(left, L0A), left.type, m, k, divideUp(k, SIDE), 1);
  Factor b(Operand(right, L0B), right.type, n, k, 1, strips);
  std::vector<float> panel(k * SIDE);
  for (int64_t strip = 0; strip < strips; strip++) {
    int64_t width = std::min(SIDE, n - strip * SIDE);
    uint32_t undefinedColumns[SIDE];
    for (int64_t j = 0; j < SIDE; j++) {
      undefinedColumns[j] = j >= width || b.undefined[strip * SIDE + j] ? -1 : 0;
      for (int64_t i = 0; i < k; i++) panel[i * SIDE + j] = j < width ? b.values[(strip * SIDE + j) * k + i] : 0;
    }
    for (int64_t row = 0; row < rows; row++) {
      float* out = reinterpret_cast<float*>(to.data) + (strip * rows + row) * SIDE;
      uint32_t* undefined = reinterpret_cast<uint32_t*>(to.undefined) + (strip * rows + row) * SIDE;
      if (row >= m || a.undefined[row]) {
        std::fill_n(undefined, SIDE, -1);
        continue;
      }
      typedef float Row __attribute__((vector_size(SIDE * 4), aligned(4)));
      Row sums = {};
      for (int64_t i = 0; i < k; i++) sums += a.values[row * k + i] * *reinterpret_cast<Row*>(&panel[i * SIDE]);
      for (int64_t j = 0; j < SIDE; j++) {
        out[j] = sizes.cmatrixInitVal ? sums[j] : out[j] + sums[j];
        undefined[j] = undefinedColumns[j] | (sizes.cmatrixInitVal ? 0 : undefined[j]);
      }
    }
  }
  // The device orders a product of ten or more whole fractals before the next one by itself.
  if (m / SIDE * (n / SIDE) >= 10) barrier(PIPE_M);
}

void copyOutProduct(uint64_t dst, Type type, const Local& src, const FixpipeParamsV220& matrix) {
  issue("Fixpipe", PIPE_FIX);
  requireType(src.type, setOf(Type::F32));
  requireType(type, FACTORS | setOf(Type::F32));
  if (matrix.quantPre != (type == Type::F16 ? F322F16 : type == Type::BF16 ? F322BF16 : NoQuant))
    fail("cast-mode", "quantPre does not name the conversion from float to %s", TYPE_NAMES[int(type)]);
  requireField("nSize", matrix.nSize, 1, 4095);
  requireField("mSize", matrix.mSize, 1, 8192);
  requireField("dstStride", matrix.dstStride, 1, UINT32_MAX);
  if (matrix.srcStride % SIDE) fail("field", "srcStride %d is not a multiple of 16 rows", matrix.srcStride);
  Operand from(src, L0C);
  machine().counts.transfers++;
  int64_t columns = matrix.nSize;
  std::vector<float> values(columns), converted(columns);
  for (int64_t row = 0; row < matrix.mSize; row++) {
    for (int64_t column = 0; column < columns; column += SIDE) {
      int64_t at = (column * matrix.srcStride + row * SIDE) * 4, bytes = std::min(SIDE, columns - column) * 4;
      from.read(at, bytes);
      from.requireDefined(at, bytes);
      memcpy(&values[column], from.data + at, bytes);
    }
    if (matrix.reluEn)
      for (float& value : values) value = maximum(value, 0);
    auto* out = reinterpret_cast<uint8_t*>(converted.data());
    narrow(type, values.data(), out, columns);
    writeGlobal(dst + row * matrix.dstStride * sizeOf(type), columns * sizeOf(type), out);
  }
}

}  // namespace sim
