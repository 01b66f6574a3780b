// A whole file, mapped for reading.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <system_error>

#include "base/error.h"
#include "base/fault_trap.h"

namespace qn {

// What the system records of a file. Times are in nanoseconds.
struct FileStamp {
    uint64_t size;
    int64_t accessed;
    int64_t modified;  // by a write, but any program may also set it
    int64_t changed;   // by anything but a read, such as a new name
};

class MappedFile {
public:
    explicit MappedFile(const std::string& path);

    const char* data() const { return view_.get(); }
    size_t size() const { return first_stamp_.size; }

    // Copies from the file what lies at `from` in the mapping. A fault would read, and keep
    // resident, dozens of pages around it.
    void read(const char* from, size_t size, char* out) const;

    // These follow the file that was opened, whatever becomes of its name.
    const FileStamp& first_stamp() const { return first_stamp_; }
    std::optional<FileStamp> stamp() const;  // empty once the file has failed to deliver a page
    Error changed_error() const;

    static size_t page_size();

    // Maps a range's pages now if the system has them cached, which spares the first tokens a page
    // fault every few kilobytes. What is still on disk is left to be read on demand.
    static void map_if_cached(const char* data, size_t size);

    // Takes a range that was copied elsewhere out of the process's resident memory.
    static void release(const char* data, size_t size);

private:
    struct Handle {
        Handle() = default;
        Handle(const Handle&) = delete;
        ~Handle();

        intptr_t value = -1;
    };

    struct Unmap {
        size_t size;
        void operator()(const char* data) const;
    };

    std::error_code open_and_map();

    std::string path_;
    Handle handle_;
    FileStamp first_stamp_{};
    std::unique_ptr<const char, Unmap> view_{nullptr, Unmap{0}};
    std::optional<FaultTrap> trap_;
};

}  // namespace qn
