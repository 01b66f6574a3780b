// A whole file, mapped for reading.
#pragma once

#include <cstddef>
#include <string>

namespace qn {

class MappedFile {
public:
    explicit MappedFile(const std::string& path);
    ~MappedFile();
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;

    const char* data() const { return data_; }
    size_t size() const { return size_; }

    static size_t page_size();

    // Maps a range's pages now if the system has them cached, which spares the first tokens a page
    // fault every few kilobytes. What is still on disk is left to be read on demand.
    static void map_if_cached(const char* data, size_t size);

    // Takes a range that was copied elsewhere out of the process's resident memory.
    static void release(const char* data, size_t size);

private:
    const char* data_ = nullptr;
    size_t size_ = 0;
};

}  // namespace qn
