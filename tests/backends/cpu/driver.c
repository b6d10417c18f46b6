// Runs rendered kernels in a program of their own, so that one built for another processor can run under an emulator.
// The text before this defines `kernels`. Each request is a header and then memory, which is changed and sent back.
#include <stdio.h>
#include <stdlib.h>

static struct {
    int64_t kernel, bytes, sizes[MAX_RANK], offsets[MAX_OPERANDS], strides[MAX_OPERANDS * MAX_RANK];
    scalar_t scalars[64];
} request;
static const int64_t leads[MAX_OPERANDS];
static char scratch[SCRATCH_BYTES] __attribute__((aligned(64)));

int main(void) {
    while (fread(&request, sizeof request, 1, stdin)) {
        char *memory = malloc(request.bytes);
        if (!fread(memory, request.bytes, 1, stdin)) return 1;
        box_t box = {.strides = request.strides, .leads = leads, .scalars = request.scalars, .scratch = scratch,
                     .streams = 1, .leader = 1};
        for (int axis = 0; axis < MAX_RANK; axis++) box.sizes[axis] = request.sizes[axis];
        for (int k = 0; k < MAX_OPERANDS; k++)  // An iota's address comes complemented.
            box.data[k] = request.offsets[k] < 0 ? (void *)~request.offsets[k] : memory + request.offsets[k];
        kernels[request.kernel](&box);
        fwrite(memory, request.bytes, 1, stdout);
        fflush(stdout);
        free(memory);
    }
    return 0;
}
