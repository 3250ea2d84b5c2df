// 8-bit matrix multiplication. Describe an operation, plan it, then run the plan:
//
//   gemm8::Matmul product{.a = x, .b = w.transposed(), .scale_a = sx, .scale_b = sw.transposed(), .out = y};
//   gemm8::Plan plan = gemm8::plan(product);
//   plan.run(product, {workspace, plan.workspace_bytes()}, stream);
#pragma once

#include "gemm8/activate.h"
#include "gemm8/experts.h"
#include "gemm8/layers.h"
#include "gemm8/matmul.h"
#include "gemm8/plan.h"
#include "gemm8/process.h"
#include "gemm8/quantize.h"
#include "gemm8/view.h"
