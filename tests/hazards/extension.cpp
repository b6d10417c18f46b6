// A pybind extension that reaches tensors' memory in each of the ways that real ones do. See test_extension.py.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>

using at::Tensor;
static const float *remembered;

static float on_workers(const Tensor &x, int64_t first_reader) {
    float last = 0;
    at::parallel_for(0, 2, 1, [&](int64_t begin, int64_t end) {
        if (end > first_reader && x.const_data_ptr<float>() && end == 2) last = x.const_data_ptr<float>()[0];
    });
    return last;
}

static float on_own_thread(const Tensor &x) {
    float seen = 0;
    std::exception_ptr error;
    std::thread([&] {
        try {
            seen = *x.const_data_ptr<float>();
        } catch (...) {
            error = std::current_exception();
        }
    }).join();
    if (error) std::rethrow_exception(error);
    return seen;
}

PYBIND11_MODULE(extension, module) {
    using without_gil = pybind11::call_guard<pybind11::gil_scoped_release>;
    module.def("typed", [](const Tensor &x) { return *x.const_data_ptr<float>(); });
    module.def("untyped", [](const Tensor &x) { return *static_cast<float *>(x.data_ptr()); });
    module.def("accessor", [](const Tensor &x) { return x.accessor<float, 1>()[0]; });
    module.def("storage", [](const Tensor &x) { return *static_cast<const float *>(x.storage().data()); });
    module.def("own_result", [](const Tensor &x) { return *x.neg().neg().const_data_ptr<float>(); });
    module.def("all_workers", [](const Tensor &x) { return on_workers(x, 0); });
    module.def("one_worker", [](const Tensor &x) { return on_workers(x, 1); }, without_gil());
    module.def("own_thread", on_own_thread, without_gil());
    module.def("own_thread_under_the_gil", on_own_thread);
    module.def("bare", [](c10::Storage storage) { return *static_cast<const float *>(storage.data()); });
    module.def("overwrite", [](const Tensor &x) { *x.data_ptr<float>() = 50; });
    module.def("remember", [](const Tensor &x) { remembered = x.const_data_ptr<float>(); });
    module.def("recall", [] { return *remembered; });
    module.def("around_an_op_on_its_own_number", [] {
        const Tensor x = at::empty({});
        float *const data = x.data_ptr<float>();
        *data = 1;
        x.mul_(2).add_(1);
        return *data;
    });
    module.def("around_an_op", [](Tensor x) {
        const float *const data = x.const_data_ptr<float>();
        x.mul_(2).add_(1);
        return *data;
    });
}
