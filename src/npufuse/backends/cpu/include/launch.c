// Cuts a loop nest into boxes and runs a kernel on each. It is built once, which keeps threads and index arithmetic
// out of every kernel's text and compile time.
#include <pthread.h>
#include <unistd.h>

#include "box.h"

// These come from the OpenMP library that torch has loaded; GNU's, LLVM's and Intel's all export them. With -fopenmp,
// Clang would need a library of its own, whose threads would compete with torch's.
void GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_barrier(void);
int omp_get_thread_num(void), omp_get_num_threads(void);

// The launch record, which program.py packs: a `launch_t` and then each `job_t`. Every field is 8 bytes wide.
typedef struct {
    void (*kernel)(const box_t *);
    int64_t rank, operands, scalars;
    int64_t element_bytes[MAX_OPERANDS];
    int64_t threads, jobs;
} launch_t;

// One use of the kernel.
typedef struct {
    int64_t words;        // The length of this record.
    int64_t is_shared;    // Whether every thread takes a part of it. Otherwise the first that is free takes it whole.
    int64_t shared_axis;  // The axis of which each thread takes a part in every box, or -1.
    int64_t boxes;        // The product of the cuts.
    int64_t staged;       // The number of operands that go through the staging buffer.
    int64_t streams;
    int64_t tables[];  // In the order of `nest_t`.
} job_t;

// See staging.py.
#define STAGING_BYTES (256 << 10)
typedef struct {
    int64_t operand, offset, dense_axis, is_loaded, is_stored;
} staged_t;

// A job's loop nest, with its tables found.
typedef struct {
    int64_t rank, operands;
    const int64_t *element_bytes, *sizes;
    const int64_t *cuts;  // The number of pieces along each axis.
    const int64_t *leads;
    const int64_t *strides, *seen_strides;  // Those in memory, and those that the kernel sees.
    const staged_t *staged;
} nest_t;

static nest_t nest_of(const launch_t *launch, const job_t *job) {
    nest_t nest = {launch->rank, launch->operands, launch->element_bytes, job->tables};
    nest.cuts = nest.sizes + nest.rank;
    nest.leads = nest.cuts + nest.rank;
    nest.strides = nest.leads + nest.operands;
    nest.seen_strides = nest.strides + (job->staged ? nest.operands * nest.rank : 0);
    nest.staged = (const staged_t *)(nest.seen_strides + nest.operands * nest.rank);
    return nest;
}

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
static void cut(box_t *box, const nest_t *nest, int axis, int64_t piece, int64_t pieces) {
    const int64_t size = nest->sizes[axis], granule = axis == nest->rank - 1 ? GRANULE : 1;
    const int64_t units = granule == 1 ? size : (size + GRANULE - 1) / GRANULE;
    const int64_t each = units / pieces, extra = units % pieces;
    const int64_t start = (piece * each + (piece < extra ? piece : extra)) * granule;
    const int64_t length = (each + (piece < extra)) * granule;
    // A thread with an empty share still joins the merges, and the loads that it hoists must stay within bounds.
    box->sizes[axis] = length && start + length > size ? size - start : length;
    for (int k = 0; length && k < nest->operands; k++)
        box->data[k] = (char *)box->data[k] + start * nest->strides[k * nest->rank + axis] * nest->element_bytes[k];
}

// Copies a box's part of one operand between memory and its tile, from `axis` inwards.
static void copy_tile(const nest_t *nest, const box_t *box, const staged_t *staged, int axis, char *memory, char *tile,
                      int is_store) {
    const int64_t bytes = nest->element_bytes[staged->operand], at = staged->operand * nest->rank + axis;
    const int64_t run = box->sizes[staged->dense_axis] * bytes;
    const int64_t count = axis == staged->dense_axis || !box->strides[at] ? 1 : box->sizes[axis];
    for (int64_t i = 0; i < count; i++, memory += nest->strides[at] * bytes, tile += box->strides[at] * bytes) {
        if (axis + 1 < nest->rank) copy_tile(nest, box, staged, axis + 1, memory, tile, is_store);
        else __builtin_memcpy(is_store ? memory : tile, is_store ? tile : memory, run);
    }
}

typedef struct {
    const launch_t *launch;
    void *const *arguments;  // Every job's addresses, and then every job's scalars.
    void **partials;
    int64_t tickets;  // How many of the jobs that are not shared have been claimed.
} team_t;

static void run_box(const launch_t *launch, const job_t *job, const nest_t *nest, box_t *box) {
    const staged_t *const staged = nest->staged;
    char *const staging = (char *)box->scratch + SCRATCH_BYTES, *memory[MAX_OPERANDS];
    for (int i = 0; i < job->staged; i++) {
        memory[i] = box->data[staged[i].operand];
        box->data[staged[i].operand] = staging + staged[i].offset;
        if (staged[i].is_loaded) copy_tile(nest, box, &staged[i], 0, memory[i], staging + staged[i].offset, 0);
    }
    launch->kernel(box);
    for (int i = 0; i < job->staged; i++)
        if (staged[i].is_stored) copy_tile(nest, box, &staged[i], 0, memory[i], staging + staged[i].offset, 1);
}

static void run_share(const team_t *team, const job_t *job, int64_t number, int thread, int threads) {
    // The loader allocates this on a thread's first launch and frees it when the thread ends.
    static __thread char scratch[SCRATCH_BYTES + STAGING_BYTES + 64];
    const launch_t *const launch = team->launch;
    const nest_t nest = nest_of(launch, job);
    const int cooperate = job->shared_axis >= 0 && threads > 1;
    box_t box;
    box.strides = nest.seen_strides;
    box.scalars = (const scalar_t *)(team->arguments + launch->jobs * nest.operands) + number * launch->scalars;
    box.scratch = scratch + (-(uintptr_t)scratch & 63);
    box.merge = cooperate ? merge : 0;
    box.partials = team->partials;
    box.leads = nest.leads;
    box.streams = job->streams;
    box.leader = !cooperate || thread == 0;

    const int64_t end = cooperate ? job->boxes : job->boxes * (thread + 1) / threads;
    for (int64_t index = cooperate ? 0 : job->boxes * thread / threads; index < end; index++) {
        for (int axis = 0; axis < nest.rank; axis++) box.sizes[axis] = nest.sizes[axis];
        for (int k = 0; k < nest.operands; k++) box.data[k] = team->arguments[number * nest.operands + k];
        int64_t rest = index;
        for (int axis = nest.rank - 1; axis >= 0; axis--) {
            const int64_t pieces = nest.cuts[axis];
            if (pieces == 1) continue;
            cut(&box, &nest, axis, rest % pieces, pieces);
            rest /= pieces;
        }
        if (cooperate) cut(&box, &nest, job->shared_axis, thread, threads);
        run_box(launch, job, &nest, &box);
    }
#ifdef __x86_64__
    if (job->streams) __asm__ volatile("sfence" ::: "memory");  // Streaming stores are not ordered with others.
#endif
}

#define EACH_JOB(launch, job, number)                                        \
    for (const job_t *job = (const job_t *)(launch + 1); number < launch->jobs; \
         number++, job = (const job_t *)((const int64_t *)job + job->words))

// The jobs are independent, so no thread waits between them. The small ones come last, to even out the threads' work.
static void run_jobs(team_t *team, int thread, int threads) {
    const launch_t *const launch = team->launch;
    int64_t number = 0, passed = 0, ticket = -1;
    EACH_JOB(launch, job, number) if (job->is_shared) run_share(team, job, number, thread, threads);
    number = 0;
    EACH_JOB(launch, job, number) {
        if (job->is_shared) continue;
        if (ticket < passed) ticket = __atomic_fetch_add(&team->tickets, 1, __ATOMIC_RELAXED);
        if (ticket == passed++) run_share(team, job, number, 0, 1);
    }
}

static void join_team(void *team) { run_jobs(team, omp_get_thread_num(), omp_get_num_threads()); }

static void *lead_team(void *data) {
    team_t *const team = data;
    void *partials[team->launch->threads];
    team->partials = partials;
    GOMP_parallel(join_team, team, team->launch->threads, 0);
    return 0;
}

int64_t npufuse_loading_process;

// GNU OpenMP keeps a team for each thread that has led one, and after a fork would wait for members that are gone. A
// new thread has no team yet.
void npufuse_launch(const launch_t *launch, void *const *arguments) {
    team_t team = {launch, arguments};
    pthread_t leader;
    if (launch->threads > 1 && getpid() == npufuse_loading_process) lead_team(&team);
    else if (launch->threads > 1 && pthread_create(&leader, 0, lead_team, &team) == 0) pthread_join(leader, 0);
    else run_jobs(&team, 0, 1);
}
