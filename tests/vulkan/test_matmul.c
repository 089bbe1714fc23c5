/* Every matmul shader, with the rotations on either side, against the expanded matrix; and against each
 * other, bit for bit. The shapes are awkward on purpose. --long adds the largest. */
#include "backend/gpu_matmul.h"
#include "backend/vulkan/device.h"

/* Unless it is to be fast, the device does without the integer dot product, and shuffles as little as any. */
static void open_fixture(fixture *f, bool fast) {
    gpu *g;
    MUST(vulkan_create(VULKAN_ANY_DEVICE, &g, &err));
    vulkan *vk = vulkan_of(g);
    vk->use_integer_dot = fast && vk->has_integer_dot;
    vk->use_matrices &= fast;
    if (!fast) vk->min_subgroup_size = 4;
    start_fixture(f, g);
}

/* Rounding the inputs to 8 bits costs about 1%, and more where short rotations spread an outlier less. */
static void trellis_matmuls_are_right_with_and_without_fast_paths(void **state) {
    const subject *s = subject_of(state);
    static const struct {
        int rows, cols, m, n;
        double tolerance;
    } shapes[] = {{136, 232, 144, 240, 0.03}, {8192, 512, 8192, 512, 0.015}, {256, 8192, 256, 8192, 0.015}};
    for (size_t i = 0; i < (s->is_long ? COUNT_OF(shapes) : 1); i++) {
        fixture fixtures[2];
        for (int fast = 0; fast < 2; fast++) open_fixture(&fixtures[fast], fast);
        if (!vulkan_of(fixtures[1].gpu)->use_integer_dot)
            print_message("this device has no integer dot product to compare\n");
        for (int expert = 0; expert < 2; expert++) {
            const float *results[2];
            for (int fast = 0; fast < 2; fast++) {
                matrix w = random_trellis(&fixtures[fast], expert, shapes[i].rows, shapes[i].cols,
                                          shapes[i].m, shapes[i].n);
                results[fast] = check_matmul(&fixtures[fast], expert ? "experts' code" : "spine's code", w,
                                             shapes[i].tolerance);
            }
            assert_memory_equal(results[0], results[1], sizeof(float) * TOKENS * shapes[i].rows);
        }
        for (int fast = 0; fast < 2; fast++) close_fixture(&fixtures[fast]);
    }
}

static void rows_longer_than_a_rotation_are_right(void **state) {
    subject_of(state);
    fixture f;
    open_fixture(&f, true);
    check_long_rows(&f);
    close_fixture(&f);
}

static void plain_matmuls_are_right_in_every_format(void **state) {
    const subject *s = subject_of(state);
    fixture f;
    open_fixture(&f, false);
    check_plain_formats(&f, s->is_long ? 9001 : 21, 5 * QUANT_GROUP);
    close_fixture(&f);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(trellis_matmuls_are_right_with_and_without_fast_paths),
        cmocka_unit_test(rows_longer_than_a_rotation_are_right),
        cmocka_unit_test(plain_matmuls_are_right_in_every_format),
    };
    return harness_main_on("vulkan", argc, argv, tests, COUNT_OF(tests));
}
