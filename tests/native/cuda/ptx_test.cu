// The PTX wrappers against plain arithmetic: passing on both shows that the emulator is faithful.
#include "harness.h"
#include "ops/cuda/common.cuh"

namespace qn::cuda {
namespace {

using namespace test;

// c = a b, all 16 x 16 and row-major; the right half takes b through movmatrix.
__global__ void multiply(const float* a, const float* b, float* c) {
    uint32_t* tiles = dynamic_shared<uint32_t>();
    float* staged = dynamic_shared<float>() + 256;
    const int lane = lane_index();
    wait_for_inputs();
    for (int i = 4 * lane; i < 256; i += 4 * kWarp) {
        cp_async(staged + i, a + i);
        cp_async(staged + 256 + i, b + i);
    }
    cp_async_commit();
    cp_async_wait();
    __syncthreads();
    for (int i = lane; i < 256; i += kWarp) tiles[i] = pack_f16(staged[2 * i], staged[2 * i + 1]);
    __syncthreads();

    uint32_t left[4], right[4], plain[4];
    const int offset = lane % 16 * 8 + lane / 16 * 4;
    ldmatrix(left, tiles + offset);
    ldmatrix_trans(right, tiles + 128 + offset);
    ldmatrix(plain, tiles + 128 + offset);
    float d[2][4] = {};
    mma_f16(d[0], left, right[0], right[1]);
    mma_f16(d[1], left, movmatrix(plain[2]), movmatrix(plain[3]));
    for (int i = 0; i < 8; ++i) {
        c[(lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i / 4][i % 4];
    }
}

const Check product("ptx", [] {
    const auto a = random_floats(256), b = random_floats(256);
    std::vector<double> want(256);
    for (int i = 0; i < 256; ++i) {
        for (int k = 0; k < 16; ++k) want[i] += double(a[i / 16 * 16 + k]) * b[k * 16 + i % 16];
    }
    const Buffer<float> left(a), right(b), c(256);
    launch(multiply, {1, kWarp, 3072}, nullptr, left.data(), right.data(), c.data());
    expect_close("a product through shared memory", c.read(), want, 1e-3);
});

}  // namespace
}  // namespace qn::cuda
