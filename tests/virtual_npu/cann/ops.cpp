// The ops of libopapi that compute here: a strided copy within one element type, and one_hot. vendor.py has the others.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "virtual.h"

namespace {

struct Tensor {
  std::vector<int64_t> sizes, strides;
  aclDataType type;
  int64_t offset;
  char* storage;

  bool broadcastsTo(const Tensor& target) const {
    auto fits = [](int64_t own, int64_t full) { return own == 1 || own == full; };
    return sizes.size() <= target.sizes.size() && std::equal(sizes.rbegin(), sizes.rend(), target.sizes.rbegin(), fits);
  }

  // The offset of a broadcast target's element, which is given by its row-major index.
  int64_t locate(const Tensor& target, int64_t index) const {
    int64_t element = offset;
    for (size_t back = 1; back <= sizes.size(); ++back) {
      int64_t size = target.sizes.end()[-back];
      if (sizes.end()[-back] > 1) element += index % size * strides.end()[-back];
      index /= size;
    }
    return element;
  }
};

struct Copy {
  Tensor target, source;

  void operator()() const {
    static const std::map<aclDataType, int> widths = {{ACL_FLOAT, 4}, {ACL_FLOAT16, 2}, {ACL_BF16, 2}, {ACL_INT32, 4},
                                                      {ACL_INT64, 8}, {ACL_UINT8, 1},   {ACL_BOOL, 1}};
    if (target.type != source.type || !widths.count(target.type)) return;
    int64_t width = widths.at(target.type), count = 1;
    for (int64_t size : target.sizes) count *= size;
    for (int64_t index = 0; index < count; ++index)
      memmove(target.storage + width * target.locate(target, index),
              source.storage + width * source.locate(target, index), width);
  }
};

// For dense int64 tensors.
struct OneHot {
  Tensor classes, on, off, result;

  static int64_t* data(const Tensor& tensor) { return reinterpret_cast<int64_t*>(tensor.storage) + tensor.offset; }

  void operator()() const {
    int64_t depth = result.sizes.back(), count = 1;
    for (int64_t size : result.sizes) count *= size;
    for (int64_t at = 0; at < count; ++at) data(result)[at] = *data(data(classes)[at / depth] == at % depth ? on : off);
  }
};

thread_local bool isInsideOp = false;

}  // namespace

extern "C" {

Tensor* aclCreateTensor(const int64_t* sizes, uint64_t rank, aclDataType type, const int64_t* strides, int64_t offset,
                        aclFormat, const int64_t*, uint64_t, char* storage) {
  return new Tensor{{sizes, sizes + rank}, {strides, strides + rank}, type, offset, storage};
}

int aclDestroyTensor(Tensor* tensor) {
  delete tensor;
  return 0;
}

int aclnnInplaceCopyGetWorkspaceSize(Tensor* target, Tensor* source, uint64_t* bytes, Copy** executor) {
  if (!source->broadcastsTo(*target)) return npu::fail(ACL_ERROR_INVALID_PARAM, "the shapes do not broadcast");
  *bytes = 0;
  *executor = new Copy{*target, *source};
  return 0;
}

int aclnnInplaceCopy(void*, uint64_t, Copy* executor, npu::Stream* stream) {
  ENTER();
  if (!npu::isIdling) stream->submit(*executor);
  delete executor;
  return 0;
}

int aclnnOneHotGetWorkspaceSize(Tensor* classes, int, Tensor* on, Tensor* off, int64_t, Tensor* result, uint64_t* bytes,
                                OneHot** executor) {
  *bytes = 0;
  *executor = new OneHot{*classes, *on, *off, *result};
  return 0;
}

int aclnnOneHot(void*, uint64_t, OneHot* executor, npu::Stream* stream) {
  ENTER();
  stream->submit(*executor);
  delete executor;
  return 0;
}

// CANN keeps an op's state for each thread between these two calls, so an op that starts meanwhile would spoil it.
void InitHugeMemThreadLocal(void*, bool) {
  if (std::exchange(isInsideOp, true)) npu::enter("an op inside another");
}
void UnInitHugeMemThreadLocal(void*, bool) { isInsideOp = false; }

// These two are counted, since only they take gelu's `approximate`.
int aclnnGeluV2GetWorkspaceSize() { return npu::enter(__func__); }
int aclnnGeluBackwardV2GetWorkspaceSize() { return npu::enter(__func__); }
}
