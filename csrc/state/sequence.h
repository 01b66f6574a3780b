// All that a model remembers of one list of tokens.
//
// A fork shares its pages, and whoever would overwrite another's rows copies that page first. A
// parked sequence has its states in RAM, and so are the pages that only parked sequences hold.
#pragma once

#include <unordered_set>

#include "state/layout.h"
#include "state/pool.h"

namespace qn {

struct MemoryLimits {
    uint64_t pool_bytes, ram_bytes;  // see qn_context_open
};

// What the sequences of a context share.
struct Memory {
    Quota all_ram;
    Pool devices, ram;
    Copier copier;
};

class Sequence {
public:
    // Both must outlive it.
    Sequence(Memory& memory, const Layout& layout);
    // A fork of a sequence that has no commit pending.
    Sequence(const Sequence& source, bool is_parked);
    ~Sequence() { clear(); }

    const Layout& layout() const { return layout_; }
    int length() const { return length_; }

    // Brings it to the devices, with room for more tokens. After a failure it means what it did.
    void reserve(int n_more, bool with_record = false);
    void park();
    void clear();

    // Sets the length, leaving the state to be written. New rows are zeros.
    void resize(int length);

    // ---- For steps, after reserve() ----

    const DeviceBytes& state(int group) const { return *states_[group]; }
    const DeviceBytes& record(int group) const { return *records_[group]; }
    const DeviceBytes& page(int group, int index) const { return *pages_[group][index]->bytes; }
    int n_pages(int group) const { return int(pages_[group].size()); }
    const std::vector<float>& hidden() const { return hidden_; }

    // `hidden` has the trunk's output after the last token, or for a tentative span after each.
    void advance(int n_tokens, bool is_tentative, const float* hidden);

    // Of the last span, if that was tentative. The state lags behind by n_pending() tokens until
    // a commit has applied their record.
    void keep(int n_tokens);
    int n_pending() const { return n_pending_; }
    void mark_committed() { n_pending_ = 0; }

    // ---- For files and budgets ----

    // The bytes of a part in a file's order, wherever they lie now.
    std::vector<DeviceBytes> bytes_of(qn_part part, int first, int count);

    // Adds what is not yet in `seen`.
    void count_bytes(std::unordered_set<const void*>& seen, qn_usage& usage) const;

private:
    struct Page {
        Allocation bytes;
        bool is_parked;
        std::vector<const Sequence*> holders;
    };
    using Pages = std::vector<std::shared_ptr<Page>>;

    Pool& pool(bool is_parked) { return is_parked ? memory_.ram : memory_.devices; }
    Allocation allocate(const Device& device, size_t bytes, bool is_parked, int n_together = 1);
    std::vector<Allocation> copy_states(const Sequence& source, bool is_parked);
    void allocate_states();
    void keep_pages_for(int n_tokens);
    void move_pages(int group, bool to_ram);
    std::shared_ptr<Page> new_page(int group, int capacity);
    void make_writable(int group, int end);
    void release(Pages& pages, size_t n_kept);
    void add_rows(std::vector<DeviceBytes>& bytes, const KvCache& cache, int first,
                  int count) const;

    Memory& memory_;
    const Layout& layout_;
    int length_ = 0;
    int n_claimed_ = 0;  // rows of the pages: the length, and what has been reserved past it
    bool is_parked_ = false;
    std::vector<Allocation> states_, records_;  // of each group; none before they are needed
    std::vector<Pages> pages_;                  // of each group
    std::vector<float> hidden_, pending_hidden_;
    int n_pending_ = 0;
};

}  // namespace qn
