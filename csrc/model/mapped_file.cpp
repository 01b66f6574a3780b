#include "model/mapped_file.h"

#include <cerrno>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "base/tensor.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace qn {
namespace {

#ifndef _WIN32

FileStamp stamp_of(const struct stat& status) {
    const auto nanoseconds = [](timespec time) {
        return int64_t(uint64_t(time.tv_sec) * 1'000'000'000 + uint64_t(time.tv_nsec));
    };
#ifdef __APPLE__
    return {uint64_t(status.st_size), nanoseconds(status.st_atimespec),
            nanoseconds(status.st_mtimespec), nanoseconds(status.st_ctimespec)};
#else
    return {uint64_t(status.st_size), nanoseconds(status.st_atim), nanoseconds(status.st_mtim),
            nanoseconds(status.st_ctim)};
#endif
}

// The whole pages inside a range.
struct Pages {
    Pages(const char* data, size_t bytes) {
        const uintptr_t page = MappedFile::page_size(), address = uintptr_t(data);
        const uintptr_t first = round_up(address, page), last = (address + bytes) / page * page;
        start = reinterpret_cast<char*>(first);
        size = last > first ? last - first : 0;
    }

    char* start;
    size_t size;
};

#endif

}  // namespace

MappedFile::MappedFile(const std::string& path) : path_(path) {
    std::error_code error;
    // Asking for the size first also refuses folders, and pipes, whose opening would block.
    first_stamp_.size = std::filesystem::file_size(std::filesystem::u8path(path), error);
    if (!error && size() == 0) throw Error(QN_MODEL_FILE_ERROR, path, " is empty.");
    if (!error) error = open_and_map();
    if (error == std::errc::not_enough_memory) {
        throw Error(QN_DEVICE_ERROR, "There is too little memory to map the ", human_bytes(size()),
                    " of ", path, ". Raise the limit on the address space (ulimit -v).");
    }
    if (error) throw Error(QN_MODEL_FILE_ERROR, "Cannot read ", path, ": ", error.message(), ".");
    trap_.emplace(data(), size());
}

Error MappedFile::changed_error() const {
    return Error(QN_MODEL_FILE_ERROR, path_,
                 " was overwritten, truncated or became unreadable while it was loaded. Open the "
                 "model again. To replace a model that is in use, write a new file and rename it.");
}

#ifdef _WIN32

// While the handle is open, nobody may write to the file.
std::error_code MappedFile::open_and_map() {
    const HANDLE file = CreateFileW(std::filesystem::u8path(path_).c_str(), GENERIC_READ,
                                    FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr, OPEN_EXISTING,
                                    FILE_ATTRIBUTE_NORMAL, nullptr);
    if (file == INVALID_HANDLE_VALUE) return {int(GetLastError()), std::system_category()};
    handle_.value = intptr_t(file);
    const HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
    if (mapping) view_.reset(static_cast<char*>(MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0)));
    const std::error_code error(view_ ? 0 : int(GetLastError()), std::system_category());
    if (mapping) CloseHandle(mapping);
    return error;
}

MappedFile::Handle::~Handle() {
    if (value != -1) CloseHandle(HANDLE(value));
}

void MappedFile::Unmap::operator()(const char* data) const { UnmapViewOfFile(data); }
void MappedFile::read(const char* from, size_t size, char* out) const {
    std::memcpy(out, from, size);
}
std::optional<FileStamp> MappedFile::stamp() const { return first_stamp_; }
size_t MappedFile::page_size() { return 4096; }
void MappedFile::map_if_cached(const char*, size_t) {}
// Unlocking pages that are not locked removes them from the working set.
void MappedFile::release(const char* data, size_t size) { VirtualUnlock(LPVOID(data), size); }

#else

std::error_code MappedFile::open_and_map() {
    const int file = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
    handle_.value = file;
    struct stat status;
    if (file < 0 || fstat(file, &status) != 0) return {errno, std::generic_category()};
    first_stamp_ = stamp_of(status);
    void* memory = mmap(nullptr, size(), PROT_READ, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) return {errno, std::generic_category()};
    view_ = {static_cast<const char*>(memory), Unmap{size()}};
    return {};
}

MappedFile::Handle::~Handle() {
    if (value != -1) close(int(value));
}

void MappedFile::Unmap::operator()(const char* data) const {
    munmap(const_cast<char*>(data), size);
}

void MappedFile::read(const char* from, size_t size, char* out) const {
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pread(int(handle_.value), out + done, size - done, from + done - data());
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) throw changed_error();
        done += count;
    }
}

std::optional<FileStamp> MappedFile::stamp() const {
    struct stat status;
    if (trap_->has_sprung() || fstat(int(handle_.value), &status) != 0) return std::nullopt;
    return stamp_of(status);
}

size_t MappedFile::page_size() { return size_t(sysconf(_SC_PAGESIZE)); }

void MappedFile::map_if_cached([[maybe_unused]] const char* data, [[maybe_unused]] size_t size) {
#ifdef __linux__
    const Pages pages(data, size);
    if (pages.size == 0) return;
    // Fingerprints and read-ahead cache a few pages of every weight, at regular places. To mistake
    // those for the whole would read the whole file, so ask at many irregular ones.
    constexpr int kProbes = 16;
    constexpr double kGoldenRatio = 0.6180339887;
    const auto n_pages = double(pages.size / page_size());
    for (int i = 1; i <= kProbes; ++i) {
        char* page = pages.start + size_t(std::fmod(i * kGoldenRatio, 1) * n_pages) * page_size();
        unsigned char cached = 0;
        if (mincore(page, 1, &cached) != 0 || !(cached & 1)) return;
    }
    // MADV_POPULATE_READ would do nothing before Linux 5.14, nor in some containers.
    const volatile char* const first = pages.start;
    for (size_t at = 0, step = page_size(); at < pages.size; at += step) first[at];
#endif
}

void MappedFile::release(const char* data, size_t size) {
    const Pages pages(data, size);
    madvise(pages.start, pages.size, MADV_DONTNEED);
}

#endif

}  // namespace qn
