// The algorithms that float and double share. elementary.h includes this once for each, with these macros set:
//
//   T, WIDTH, X86         the type's name, its bits, and the suffix of its x86 instructions
//   MANTISSA, BIAS        its format
//   CONSTANT(f32, f64)    the one of the two that belongs to it

#define F(name) JOIN(name##_, T)
#define REAL F(v)
#define SCALAR F(s)
#define MASK JOIN(v_i, WIDTH)
#define WORD JOIN(v_u, WIDTH)
#define ALL(x) F(splat)(x)
#define POLYNOMIAL(x, name) HORNER(T, x, CONSTANT(name##_F32, name##_F64))

#define LN2 CONSTANT(0.693147182f, 0.69314718055994531)
// Adding this to a small number rounds it to an integer, which the low bits of the sum then hold.
#define ROUNDER CONSTANT(0x1.8p23f, 0x1.8p52)
// Beyond these, exp is 0 or infinite.
#define EXP_LOWEST CONSTANT(-104.0f, -745.25)
#define EXP_HIGHEST CONSTANT(89.0f, 710.0)

// Computes the chosen lanes with the C library. Other lanes stay, so that no result depends on its neighbours.
static __attribute__((noinline, unused)) REAL F(patch)(REAL result, MASK chosen, SCALAR (*call)(SCALAR), REAL x) {
    for (int i = 0; i < LANES; i++)
        if (chosen[i]) result[i] = call(x[i]);
    return result;
}

static __attribute__((noinline, unused)) REAL F(patch2)(REAL result, MASK chosen, SCALAR (*call)(SCALAR, SCALAR),
                                                        REAL x, REAL y) {
    for (int i = 0; i < LANES; i++)
        if (chosen[i]) result[i] = call(x[i], y[i]);
    return result;
}

VECTOR_FN int F(any)(MASK mask) { return any_lane(JOIN(mask_to_bool, WIDTH)(mask)); }

// x = n log(2) + r. The low bits of `biased` hold n + bias.
typedef struct {
    REAL x, n, r;
    WORD biased;
} F(reduced);

VECTOR_FN F(reduced) F(reduce_with_bias)(REAL x, SCALAR bias) {
    REAL sum = F(fma)(x, ALL(1 / LN2), ALL(ROUNDER + bias));
    REAL n = sum - (ROUNDER + bias);
    // The first part of log(2) is short enough for its product to be exact without a fused multiply-add.
    REAL r = F(fma)(n, ALL(CONSTANT(-0x1.62ep-1f, -0x1.62e42ffp-1)), x);
    r = F(fma)(n, ALL(CONSTANT(-3.19461849e-5f, 4.2009150726810846e-11)), r);
    return (F(reduced)){x, n, r, (WORD)sum};
}

// This bias gives the sum of the exponent fields of two factors of 2^n.
VECTOR_FN F(reduced) F(reduce_by_ln2)(REAL x) { return F(reduce_with_bias)(x, 2 * BIAS); }

VECTOR_FN REAL F(clamp_for_exp)(REAL x) {
#ifndef NPUFUSE_AVX512
    x = F(at_least)(x, EXP_LOWEST);
#endif
    return F(at_most)(x, EXP_HIGHEST);
}

// p 2^n. Lanes that underflow fully are zeroed rather than computed, because Intel cores underflow in slow microcode
// and a masked softmax is full of exp(-inf).
VECTOR_FN REAL F(scale)(REAL p, F(reduced) by) {
#ifdef NPUFUSE_AVX512
    uint16_t kept;
    __asm__("vcmpnle" X86 " %2, %1, %0" : "=Yk"(kept) : "v"(by.x), "v"(ALL(EXP_LOWEST)));
    __asm__("vscalef" X86 " %2, %1, %0%{%3%}%{z%}" : "=v"(p) : "v"(p), "v"(by.n), "Yk"(kept));
    return p;
#else
    WORD first = by.biased << (MANTISSA - 1) & (WORD)ALL(__builtin_inff());
    WORD second = (by.biased << MANTISSA) - first;
    return p * (REAL)(first & (WORD)(by.x > EXP_LOWEST)) * (REAL)second;
#endif
}

VECTOR_FN REAL F(exp_small)(REAL r) { return F(fma)(F(fma)(POLYNOMIAL(r, EXP), r, ALL(1)), r, ALL(1)); }
VECTOR_FN REAL F(expm1_small)(REAL r) { return F(fma)(POLYNOMIAL(r, EXP), r * r, r); }

VECTOR_FN REAL F(exp)(REAL x) {
    F(reduced) parts = F(reduce_by_ln2)(F(clamp_for_exp)(x));
    return F(scale)(F(exp_small)(parts.r), parts);
}

// exp for an x that is not positive, as in a softmax. Nothing overflows, so one factor of 2^n can be a constant.
VECTOR_FN REAL F(exp_to_one)(REAL x) {
#ifdef NPUFUSE_AVX512
    return F(exp)(x);
#else
    F(reduced) parts = F(reduce_with_bias)(F(at_least)(x, EXP_LOWEST), BIAS + 64);
    return F(exp_small)(parts.r) * (REAL)(parts.biased << MANTISSA & (WORD)(x > EXP_LOWEST)) * (SCALAR)0x1p-64;
#endif
}

VECTOR_FN REAL F(expm1)(REAL x) {
    F(reduced) parts = F(reduce_by_ln2)(F(at_most)(F(at_least)(x, -40), EXP_HIGHEST));
    REAL half_power = (REAL)((parts.biased - (BIAS + 1)) << MANTISSA);  // 2^n itself can overflow too early.
    REAL half = F(fma)(half_power, F(expm1_small)(parts.r), half_power - (SCALAR)0.5);
    return F(select)((MASK)(F(abs)(x) < (SCALAR)0x1p-60), x, half + half);
}

VECTOR_FN REAL F(tanh_from_expm1)(REAL x) {
    REAL size = F(at_most)(F(abs)(x), 20);
    F(reduced) parts = F(reduce_by_ln2)(size + size);
    REAL power = (REAL)((parts.biased - BIAS) << MANTISSA);
    REAL grown = F(fma)(power, F(expm1_small)(parts.r), power - 1);
    return F(copysign)(grown / (grown + 2), x);
}

VECTOR_FN REAL F(erf_small)(REAL x) {
    REAL square = x * x;
    return F(fma)(POLYNOMIAL(square, ERF_SMALL), x, x);
}

// What rounding takes from x^2. Without a fused multiply-add, x is cut into halves whose products are exact.
VECTOR_FN REAL F(square_error)(REAL x) {
#ifdef NPUFUSE_SSE2
    REAL high = (REAL)((WORD)x >> (MANTISSA / 2 + 1) << (MANTISSA / 2 + 1)), low = x - high;
    return (high * high - x * x) + 2 * high * low + low * low;
#else
    return F(fma)(x, x, -(x * x));
#endif
}

// erfc(x) = exp(-x^2) (1 + p) / (1 + 2 x), where p stays below 0.3 and so adds little error.
VECTOR_FN REAL F(erfc)(REAL x) {
    REAL size = F(at_most)(F(abs)(x), CONSTANT(10.2f, 27.4));
    REAL u = size / (size + CONSTANT(2.0f, 3.0)), p = u * POLYNOMIAL(u - (SCALAR)0.5, ERFC);
    F(reduced) parts = F(reduce_by_ln2)(-(size * size));
    REAL q = F(expm1_small)(parts.r - F(square_error)(size));  // exp magnifies the square's rounding.
    REAL product = F(fma)(p, q, p + q) + 1;
    REAL result = F(scale)(product / F(fma)(size, ALL(2), ALL(1)), parts);
    return F(select)((MASK)(x < 0), 2 - result, result);
}

// x^y, given y log|x| as high + low: exp turns its absolute error into a relative one, so it needs the extra bits.
VECTOR_FN REAL F(finish_pow)(REAL x, REAL y, REAL high, REAL low) {
    F(reduced) parts = F(reduce_by_ln2)(F(clamp_for_exp)(high));
    REAL result = F(scale)(F(exp_small)(parts.r + (REAL)((MASK)low & (MASK)(F(abs)(high) < -EXP_LOWEST))), parts);

    REAL size = F(abs)(x);
    MASK whole = (MASK)(F(trunc)(y) == y), odd = whole & (MASK)(F(trunc)(y * (SCALAR)0.5) * 2 != y);
    result = F(select)((MASK)(y == 0) | (MASK)(x == 1) | ((MASK)(size == 1) & whole), ALL(1), result);
    MASK undefined = (MASK)(x < 0) & (MASK)(size < ALL(__builtin_inff())) & ~whole;
    return (REAL)((MASK)result | ((MASK)x & odd & (MASK)ALL(-0.0)) | undefined);
}

// x = m 2^e with 3/4 <= m < 3/2, for x >= 0. For zero, infinity and NaN, e is the logarithm.
typedef struct {
    REAL m, e;
} F(factors);

VECTOR_FN F(factors) F(factor)(REAL x) {
#ifdef NPUFUSE_AVX512
    REAL m = ASM1(REAL, "vgetmant" X86 " $7, %1, %0", x);
    return (F(factors)){m, ASM1(REAL, "vgetexp" X86 " %1, %0", x) - ASM1(REAL, "vgetexp" X86 " %1, %0", m)};
#else
    const SCALAR whole = CONSTANT(0x1p23f, 0x1p52);
    MASK subnormal = (MASK)(x < CONSTANT(0x1p-126f, 0x1p-1022));
    WORD bits = (WORD)F(select)(subnormal, x * whole, x) + ((WORD)ALL(1) - (WORD)ALL(0.75));
    REAL m = (REAL)((bits & ~(WORD)ALL(-__builtin_inff())) + (WORD)ALL(0.75));
    REAL e = (REAL)(bits >> MANTISSA | (WORD)ALL(whole));
    e -= F(select)(subnormal, ALL(whole + BIAS + MANTISSA), ALL(whole + BIAS));
    e = F(select)((MASK)(x < ALL(__builtin_inff())), e, x);
    return (F(factors)){m, F(select)((MASK)(x == 0), ALL(-__builtin_inff()), e)};
#endif
}

// log(x) + small. The small term goes in before the last roundings.
VECTOR_FN REAL F(log_plus)(REAL x, REAL small) {
    F(factors) parts = F(factor)(x);
    REAL f = parts.m - 1;
#if WIDTH == 32
    REAL log_m = f + F(fma)(HORNER(f32, f, LOG_F32), f * f, small);
#else
    REAL s = f / (f + 2), square = s * s;  // log(m) = 2 atanh(s), and 2 s = f - s f.
    REAL log_m = f + F(fma)(s, F(fma)(HORNER(f64, square, LOG_F64), square, -f), small);
#endif
    return (REAL)((MASK)F(fma)(parts.e, ALL(LN2), log_m) | (MASK)(x < 0));
}

VECTOR_FN REAL F(log)(REAL x) { return F(log_plus)(x, ALL(0)); }

VECTOR_FN REAL F(log1p)(REAL x) {
    REAL sum = x + 1;
    REAL lost = (x - (sum - 1)) / sum;  // To first order, what rounding the sum took from its logarithm.
    return F(copysign)(F(log_plus)(sum, (REAL)((MASK)lost & (MASK)(lost == lost))), x);
}

// sin(x + quarter_turns pi / 2) for x >= 0, with its sign flipped where `flip` has its sign bit set.
VECTOR_FN REAL F(sine)(REAL x, int quarter_turns, WORD flip) {
    REAL sum = F(fma)(x, ALL(0.63661977236758134), ALL(ROUNDER));
    REAL n = sum - ROUNDER;
    REAL r = F(exact_fma)(n, ALL(CONSTANT(-0x1.921fb6p0f, -0x1.921fb54442d18p0)), x);
    r = F(exact_fma)(n, ALL(CONSTANT(0x1.777a5cp-25f, -0x1.1a62633145c07p-54)), r);
    r = F(fma)(n, ALL(CONSTANT(0x1.ee59dap-50f, 0x1.f1976b7ed8fbcp-110)), r);
    REAL square = r * r;
    REAL sin_r = F(fma)(POLYNOMIAL(square, SIN), square * r, r);
    REAL cos_r = F(fma)(POLYNOMIAL(square, COS), square, ALL(1));
    WORD quadrant = (WORD)sum + quarter_turns;
    REAL result = F(select)(-(MASK)(quadrant & 1), cos_r, sin_r);
    return (REAL)((WORD)result ^ ((quadrant << (WIDTH - 2) ^ flip) & (WORD)ALL(-0.0)));
}

// The vector code serves arguments, or quotients, below `limit`. With no exact multiply-add it serves none.
#if defined(NPUFUSE_SSE2) && WIDTH == 64
#define BEYOND(size, limit) ~(MASK){0}
#else
#define BEYOND(size, limit) (MASK)(size >= limit)
#endif

VECTOR_FN REAL F(sin)(REAL x) {
    REAL size = F(abs)(x), result = F(sine)(size, 0, (WORD)x);
    MASK huge = BEYOND(size, CONSTANT(0x1p18f, 0x1p40));
    return RARELY(F(any)(huge)) ? F(patch)(result, huge, CONSTANT(sinf, sin), x) : result;
}

VECTOR_FN REAL F(cos)(REAL x) {
    REAL size = F(abs)(x), result = F(sine)(size, 1, (WORD){0});
    MASK huge = BEYOND(size, CONSTANT(0x1p18f, 0x1p40));
    return RARELY(F(any)(huge)) ? F(patch)(result, huge, CONSTANT(cosf, cos), x) : result;
}

// Rounding can carry the quotient up to the next integer, but no further, and either remainder is exact.
VECTOR_FN REAL F(fmod)(REAL x, REAL y) {
    REAL a = F(abs)(x), b = F(abs)(y), quotient = a / b;
    REAL rest = F(exact_fma)(-F(trunc)(quotient), b, a);
    rest += (REAL)((MASK)b & (MASK)(rest < 0));
    REAL result = F(copysign)(F(select)((MASK)(a < b), a, rest), x);
    MASK huge = BEYOND(quotient, CONSTANT(0x1p24f, 0x1p53));
    return RARELY(F(any)(huge)) ? F(patch2)(result, huge, CONSTANT(fmodf, fmod), x, y) : result;
}

#undef F
#undef REAL
#undef SCALAR
#undef MASK
#undef WORD
#undef ALL
#undef POLYNOMIAL
#undef LN2
#undef ROUNDER
#undef EXP_LOWEST
#undef EXP_HIGHEST
#undef BEYOND
#undef T
#undef WIDTH
#undef X86
#undef MANTISSA
#undef BIAS
#undef CONSTANT
