// Owners of the CUDA runtime's objects.
#pragma once

#include <memory>
#include <type_traits>

#include "ops/cuda/launch.h"

namespace qn::cuda {

template <auto destroy>
struct Destroy {
    template <class T>
    void operator()(T* object) const {
        destroy(object);
    }
};

template <class Handle, auto destroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using Stream = Owner<cudaStream_t, cudaStreamDestroy>;
using Event = Owner<cudaEvent_t, cudaEventDestroy>;
using RecordedGraph = Owner<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

// These belong to the current GPU.

inline Stream make_stream() {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    return Stream(stream);
}

inline Event make_event() {
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    return Event(event);
}

// Records what `enqueue` puts on the stream, instead of running it.
template <class Enqueue>
GraphExec capture(cudaStream_t stream, const Enqueue& enqueue) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "start a capture");
    cudaGraph_t recorded = nullptr;
    try {
        enqueue();
    } catch (...) {
        cudaStreamEndCapture(stream, &recorded);
        const RecordedGraph discarded(recorded);
        throw;
    }
    check(cudaStreamEndCapture(stream, &recorded), "capture a step");
    const RecordedGraph graph(recorded);
    cudaGraphExec_t executable;
    check(cudaGraphInstantiateWithFlags(&executable, recorded, 0), "instantiate a step");
    return GraphExec(executable);
}

}  // namespace qn::cuda
