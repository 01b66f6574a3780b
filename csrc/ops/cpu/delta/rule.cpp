// The delta rule alone.
#include "ops/cpu/delta/sequence.h"

namespace qn::cpu::QN_ISA {
namespace {

class Rule {
public:
    Rule(const DeltaRuleArgs& args, Arena& arena)
        : args_(args), scan_(arena, args.heads, args.n_tokens) {}

    void run(DeltaTask task) {
        const DeltaHeads& heads = args_.heads;
        const Sequence seq(args_, task.seq);
        const auto value_head = [&](int i) {
            return heads.value_head(task.key_head, task.first + i);
        };
        const auto state = [&](int i) {
            return StateEnds{seq.state(args_.initial_state, value_head(i)),
                             seq.state(args_.final_state, value_head(i)), args_.state_transposed};
        };

        for (int i = 0; i < task.count; ++i) scan_.open(i, state(i));
        for (int first = 0; first < seq.length; first += kChunk) {
            seq.read_keys(first, task.key_head, scan_.keys);
            scan_.begin_chunk(seq.chunk_length(first));
            for (int i = 0; i < task.count; ++i) {
                const int head = value_head(i), next = first + kChunk;
                seq.read_values(args_.in.v, first, head, scan_.values.v, scan_.values.width);
                seq.read_gates(first, head, scan_.values);

                Lookahead ahead;
                seq.look_ahead(args_.out, first, head, heads.value_dim, ahead);
                seq.look_ahead(args_.in.v, next, head, heads.value_dim, ahead);
                if (i == 0) seq.look_ahead(args_.in.q, next, task.key_head, heads.key_dim, ahead);
                if (i == task.count - 1) {
                    seq.look_ahead(args_.in.k, next, task.key_head, heads.key_dim, ahead);
                }
                scan_.advance(i, state(i), ahead);
                seq.write_values(scan_.values.o, args_.out, first, head);
            }
        }
        for (int i = 0; i < task.count; ++i) scan_.close(i, state(i));
    }

private:
    const DeltaRuleArgs& args_;
    Scan scan_;
};

}  // namespace

const DeltaKernel<DeltaRuleArgs> delta_rule_kernel = {scratch_bytes_of<Rule>, run_in<Rule>};

}  // namespace qn::cpu::QN_ISA
