// Cuts a loop nest into boxes and runs a kernel on each. It is built once, which keeps threads and index arithmetic
// out of every kernel's text and compile time.
#include "box.h"

// These come from the OpenMP library that torch has loaded; GNU's, LLVM's and Intel's all export them. With -fopenmp,
// Clang would need a library of its own, whose threads would compete with torch's.
void GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void), omp_get_num_threads(void);

// Packed by backend.py. Every field is 8 bytes wide.
typedef struct {
    void (*kernel)(const box_t *);
    int64_t rank, operands;
    int64_t threads;
    int64_t shared_axis;  // The axis of which each thread takes a part in every box, or -1.
    int64_t boxes;        // The product of `cuts`.
    int64_t staged;       // The number of operands that go through the staging buffer.
    int64_t streams;
    int64_t sizes[MAX_RANK];
    int64_t cuts[MAX_RANK];  // The number of pieces along each axis.
    int64_t element_bytes[MAX_OPERANDS];
    int64_t leads[MAX_OPERANDS];
    int64_t strides[];  // Those in memory, then those that the kernel sees, and then each `staged_t`.
} plan_t;

// See staging.py.
#define STAGING_BYTES (256 << 10)
typedef struct {
    int64_t operand, offset, dense_axis, is_loaded, is_stored;
} staged_t;

#define MERGE(type, combined)                                               \
    for (int64_t i = start / sizeof(type); i < end / sizeof(type); i++) {   \
        type a = ((type *)total)[i], b = ((const type *)part)[i];           \
        ((type *)total)[i] = combined;                                      \
    }                                                                       \
    break

static void merge_into(void *total, const void *part, uint64_t start, uint64_t end, merge_t kind) {
    switch (kind) {
        case SUM_F64: MERGE(double, a + b);
        case SUM_I32: MERGE(uint32_t, a + b);
        case SUM_I64: MERGE(uint64_t, a + b);
        case MAX_F32: MERGE(float, a > b || a != a ? a : b);
        case MAX_F64: MERGE(double, a > b || a != a ? a : b);
        case MAX_I32: MERGE(int32_t, a > b ? a : b);
        case MAX_I64: MERGE(int64_t, a > b ? a : b);
        case MIN_F32: MERGE(float, a < b || a != a ? a : b);
        case MIN_F64: MERGE(double, a < b || a != a ? a : b);
        case MIN_I32: MERGE(int32_t, a < b ? a : b);
        case MIN_I64: MERGE(int64_t, a < b ? a : b);
    }
}

// Each thread combines some of the cache lines, always in thread order, so that every run gives the same bits.
static void merge(const box_t *box, void *partial, int64_t bytes, merge_t kind) {
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t lines = (bytes + 63) / 64, start = lines * thread / threads * 64;
    const int64_t limit = lines * (thread + 1) / threads * 64, end = limit < bytes ? limit : bytes;
    void **const partials = box->partials;
    partials[thread] = partial;
    GOMP_barrier();
    if (start < end) {
        for (int other = 1; other < threads; other++) merge_into(partials[0], partials[other], start, end, kind);
        for (int other = 1; other < threads; other++)
            __builtin_memcpy((char *)partials[other] + start, (char *)partials[0] + start, end - start);
    }
    GOMP_barrier();
}

// Narrows the box to one piece of an axis.
static void cut(box_t *box, const plan_t *plan, int axis, int64_t piece, int64_t pieces) {
    const int64_t size = plan->sizes[axis], granule = axis == plan->rank - 1 ? GRANULE : 1;
    const int64_t units = granule == 1 ? size : (size + GRANULE - 1) / GRANULE;
    const int64_t each = units / pieces, extra = units % pieces;
    const int64_t start = (piece * each + (piece < extra ? piece : extra)) * granule;
    const int64_t length = (each + (piece < extra)) * granule;
    // A thread with an empty share still joins the merges, and the loads that it hoists must stay within bounds.
    box->sizes[axis] = length && start + length > size ? size - start : length;
    for (int k = 0; length && k < plan->operands; k++)
        box->data[k] = (char *)box->data[k] + start * plan->strides[k * plan->rank + axis] * plan->element_bytes[k];
}

// Copies a box's part of one operand between memory and its tile, from `axis` inwards.
static void copy_tile(const plan_t *plan, const box_t *box, const staged_t *staged, int axis, char *memory, char *tile,
                      int is_store) {
    const int64_t bytes = plan->element_bytes[staged->operand], at = staged->operand * plan->rank + axis;
    const int64_t run = box->sizes[staged->dense_axis] * bytes;
    const int64_t count = axis == staged->dense_axis || !box->strides[at] ? 1 : box->sizes[axis];
    for (int64_t i = 0; i < count; i++, memory += plan->strides[at] * bytes, tile += box->strides[at] * bytes) {
        if (axis + 1 < plan->rank) copy_tile(plan, box, staged, axis + 1, memory, tile, is_store);
        else __builtin_memcpy(is_store ? memory : tile, is_store ? tile : memory, run);
    }
}

static void run_box(const plan_t *plan, box_t *box, char *staging) {
    const staged_t *const staged = (const staged_t *)(box->strides + plan->operands * plan->rank);
    char *memory[MAX_OPERANDS];
    for (int i = 0; i < plan->staged; i++) {
        memory[i] = box->data[staged[i].operand];
        box->data[staged[i].operand] = staging + staged[i].offset;
        if (staged[i].is_loaded) copy_tile(plan, box, &staged[i], 0, memory[i], staging + staged[i].offset, 0);
    }
    plan->kernel(box);
    for (int i = 0; i < plan->staged; i++)
        if (staged[i].is_stored) copy_tile(plan, box, &staged[i], 0, memory[i], staging + staged[i].offset, 1);
}

static void run_share(const plan_t *plan, void *const *arguments, void **partials, int thread, int threads) {
    // The loader allocates this on a thread's first launch and frees it when the thread ends.
    static __thread char scratch[SCRATCH_BYTES + STAGING_BYTES + 64];
    const int cooperate = plan->shared_axis >= 0 && threads > 1;
    box_t box;
    box.strides = plan->strides + plan->operands * plan->rank;
    box.scalars = (const scalar_t *)(arguments + plan->operands);
    box.scratch = scratch + (-(uintptr_t)scratch & 63);
    box.merge = cooperate ? merge : 0;
    box.partials = partials;
    box.leads = plan->leads;
    box.streams = plan->streams;
    box.leader = !cooperate || thread == 0;

    const int64_t end = cooperate ? plan->boxes : plan->boxes * (thread + 1) / threads;
    for (int64_t index = cooperate ? 0 : plan->boxes * thread / threads; index < end; index++) {
        __builtin_memcpy(box.sizes, plan->sizes, sizeof box.sizes);
        for (int k = 0; k < plan->operands; k++) box.data[k] = arguments[k];
        int64_t rest = index;
        for (int axis = plan->rank - 1; axis >= 0; axis--) {
            const int64_t pieces = plan->cuts[axis];
            if (pieces == 1) continue;
            cut(&box, plan, axis, rest % pieces, pieces);
            rest /= pieces;
        }
        if (cooperate) cut(&box, plan, plan->shared_axis, thread, threads);
        run_box(plan, &box, (char *)box.scratch + SCRATCH_BYTES);
    }
#ifdef __x86_64__
    if (plan->streams) __asm__ volatile("sfence" ::: "memory");  // Streaming stores are not ordered with others.
#endif
}

typedef struct {
    const plan_t *plan;
    void *const *arguments;
    void **partials;
} team_t;

static void join_team(void *data) {
    const team_t *team = data;
    run_share(team->plan, team->arguments, team->partials, omp_get_thread_num(), omp_get_num_threads());
}

// `arguments` holds the operands' addresses, then the scalars.
void npufuse_launch(const plan_t *plan, void *const *arguments) {
    if (plan->threads == 1) {
        run_share(plan, arguments, 0, 0, 1);
        return;
    }
    void *partials[plan->threads];
    GOMP_parallel(join_team, &(team_t){plan, arguments, partials}, plan->threads, 0);
}
