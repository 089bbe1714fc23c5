// What a shader with cooperative matrices starts with. A subgroup has exactly SUBGROUP threads, which
// together multiply [M][K] by [K][N]. How a matrix's elements are spread over them is the driver's secret.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "../common.glsl"

layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;

const uint SUBGROUPS = COOPERATIVE_THREADS / SUBGROUP;

// clang-format off
#define LEFT(type) coopmat<type, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define RIGHT(type) coopmat<type, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define SUMS(type) coopmat<type, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define ELEMENTS(i, matrix) [[unroll]] for (int i = 0; i < matrix.length(); i++)
// clang-format on
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
