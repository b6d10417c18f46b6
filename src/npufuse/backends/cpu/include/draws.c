// Draws from PyTorch's CPU generator, a Mersenne Twister (MT19937), a vector of words at a time.
#include <pthread.h>
#include <stdint.h>

#define WORDS 624
#define REACH 397  // How far ahead the word lies that is mixed into each.

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
typedef uint32_t words_t __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint64_t pairs_t __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint8_t flags_t __attribute__((vector_size(LANES / 2), aligned(1), may_alias));
#define AT(type, pointer) (*(type *)(pointer))

#define TWIST(word, next, far) \
    ((far) ^ (((word) & 0x80000000u) | ((next) & 0x7fffffffu)) >> 1 ^ (-((next) & 1) & 0x9908b0dfu))
#define TEMPER(y) (y ^= y >> 11, y ^= y << 7 & 0x9d2c5680u, y ^= y << 15 & 0xefc60000u, y ^= y >> 18)

// A draw is two words, the first the higher, cut to 53 bits. In memory the first is the lower half of a pair.
#define IS_BELOW(pair, threshold) (((((pair) << 32 | (pair) >> 32) & ((1ull << 53) - 1)) - (threshold)) >> 63)

#define BLOCKS 6  // Of WORDS each, made at a time. They stay in the first-level cache.

// PyTorch's `mt19937_data_pod`. `left` is one more than the words that it has yet to hand out.
typedef struct {
    uint64_t seed;
    int left;
    uint8_t is_seeded;
    uint32_t next, words[WORDS];
} twister_t;

// Writes whether each of `count` draws is below `threshold`, and returns the next word's position in the new `state`.
// `position` counts the words of `state` that are used up.
static int64_t bernoulli(uint32_t *state, int64_t position, uint64_t threshold, uint8_t *mask, int64_t count) {
    uint32_t stream[(BLOCKS + 1) * WORDS] __attribute__((aligned(64)));
    for (int i = 0; i < WORDS; i++) stream[i] = state[i];
    for (int64_t end = WORDS;;) {
        int64_t draws = (end - position) / 2 < count ? (end - position) / 2 : count;
        count -= draws;
        for (; draws >= LANES / 2; draws -= LANES / 2, position += LANES, mask += LANES / 2) {
            words_t y = AT(words_t, stream + position);
            TEMPER(y);
            AT(flags_t, mask) = __builtin_convertvector(IS_BELOW((pairs_t)y, threshold), flags_t);
        }
        for (; draws; draws--, position += 2) {
            uint32_t first = stream[position], second = stream[position + 1];
            TEMPER(first), TEMPER(second);
            *mask++ = IS_BELOW((uint64_t)second << 32 | first, threshold);
        }
        __builtin_memmove(stream, stream + end - WORDS, WORDS * sizeof *stream);
        position -= end - WORDS;
        if (!count) break;
        // PyTorch renews its state only when it needs a word, so no block is made beyond the last one used.
        const int64_t blocks = (position + 2 * count - 1) / WORDS;
        end = (1 + (blocks < BLOCKS ? blocks : BLOCKS)) * WORDS;
        for (uint32_t *old = stream; old + WORDS < stream + end; old += LANES)
            AT(words_t, old + WORDS) = TWIST(AT(words_t, old), AT(words_t, old + 1), AT(words_t, old + REACH));
    }
    for (int i = 0; i < WORDS; i++) state[i] = stream[i];
    return position;
}

// `mutex` is the generator's own, which each of PyTorch's draws holds too.
void npufuse_bernoulli(pthread_mutex_t *mutex, twister_t *twister, uint64_t threshold, uint8_t *mask, int64_t count) {
    pthread_mutex_lock(mutex);
    // A fresh seed leaves `next` at 0 with no word left, and PyTorch too then renews the state first.
    twister->next = bernoulli(twister->words, twister->left > 1 ? twister->next : WORDS, threshold, mask, count);
    twister->left = WORDS + 1 - twister->next;
    pthread_mutex_unlock(mutex);
}
