// Notices when files that weights are mapped from are written to or truncated.
#pragma once

#include <atomic>
#include <deque>
#include <set>

#include "model/fingerprint.h"

namespace qn {

// It takes no lock, which a forked child could inherit held.
class FileWatch {
public:
    FileWatch(const std::set<const MappedFile*>& files, const Fingerprinter& fingerprinter);

    // Throws if a file's contents have changed since it was opened, and from then on always. It
    // costs one fstat for each file. The system stamps a file before it writes, so whatever was
    // read before a call that returns was sound.
    void check() const;

private:
    struct Watched {
        explicit Watched(const MappedFile& watched);

        const MappedFile& file;
        mutable std::atomic<int64_t> modified, changed;  // when it was last known to be intact
    };

    bool is_intact(const Watched& watched) const;

    const Fingerprinter& fingerprinter_;
    std::deque<Watched> files_;
    mutable std::atomic<const MappedFile*> spoilt_{nullptr};
};

}  // namespace qn
