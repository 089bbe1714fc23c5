/* 16-bit floats against their definitions, and the generator against SplitMix64's known stream. */
#include <math.h>

#include "base/number.h"
#include "scratch.h"

static void every_half_has_its_defined_value(void **state) {
    (void)state;
    for (int bits = 0; bits < 0x7C00; bits++) {
        int exponent = bits >> 10, fraction = bits & 0x3FF;
        float value = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
        assert_int_equal(float_to_bits(f16_to_float(bits)), float_to_bits(value));
        assert_int_equal(float_to_bits(f16_to_float(bits | 0x8000)), float_to_bits(-value));
        assert_int_equal(f16_from_float(-value), bits | 0x8000);
    }
    assert_true(isinf(f16_to_float(f16_from_float(1e9F))));
    assert_true(isnan(f16_to_float(f16_from_float(NAN))));
}

static void check_rounding(uint16_t (*narrow)(float), int bits, float low, float high) {
    float middle = (float)(((double)low + high) / 2);
    assert_int_equal(narrow(nextafterf(middle, 0)), bits);
    assert_int_equal(narrow(middle), bits + (bits & 1));
    assert_int_equal(narrow(nextafterf(middle, INFINITY)), bits + 1);
}

static void every_tie_goes_to_even(void **state) {
    (void)state;
    for (int bits = 0; bits < 0x7C00; bits++)
        check_rounding(f16_from_float, bits, f16_to_float(bits),
                       bits == 0x7BFF ? 65536 : f16_to_float(bits + 1));
    for (int bits = 0; bits < 0x7F7F; bits++)
        check_rounding(bf16_from_float, bits, bf16_to_float(bits), bf16_to_float(bits + 1));
}

static void generator_is_splitmix(void **state) {
    (void)state;
    assert_int_equal(random_word(0, 0), 0xE220A8397B1DCDAFU);
    assert_int_equal(random_word(0, 1), 0x6E789E6AA1B965F4U);
    assert_true(random_unit(0) > 0 && random_unit(UINT64_MAX) < 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_has_its_defined_value),
        cmocka_unit_test(every_tie_goes_to_even),
        cmocka_unit_test(generator_is_splitmix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
