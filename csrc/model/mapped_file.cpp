#include "model/mapped_file.h"

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "base/tensor.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace qn {
namespace {

#ifdef _WIN32

std::error_code map(const std::filesystem::path& path, size_t, const char*& data) {
    const HANDLE file = CreateFileW(path.c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE,
                                    nullptr, OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
    if (file == INVALID_HANDLE_VALUE) return {int(GetLastError()), std::system_category()};
    const HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
    if (mapping) data = static_cast<const char*>(MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0));
    const std::error_code error(data ? 0 : int(GetLastError()), std::system_category());
    if (mapping) CloseHandle(mapping);
    CloseHandle(file);
    return error;
}

#else

std::error_code map(const std::filesystem::path& path, size_t size, const char*& data) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) return {errno, std::generic_category()};
    void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
    const std::error_code error(memory == MAP_FAILED ? errno : 0, std::generic_category());
    close(file);
    if (!error) data = static_cast<const char*>(memory);
    return error;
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

MappedFile::MappedFile(const std::string& path) {
    const auto native = std::filesystem::u8path(path);
    std::error_code error;
    // Asking for the size first also refuses folders, and pipes, whose opening would block.
    size_ = std::filesystem::file_size(native, error);
    if (!error && size_ == 0) throw Error(QN_MODEL_FILE_ERROR, path, " is empty.");
    if (!error) error = map(native, size_, data_);
    if (error == std::errc::not_enough_memory) {
        throw Error(QN_DEVICE_ERROR, "There is too little memory to map the ", human_bytes(size_),
                    " of ", path, ". Raise the limit on the address space (ulimit -v).");
    }
    if (error) throw Error(QN_MODEL_FILE_ERROR, "Cannot read ", path, ": ", error.message(), ".");
}

#ifdef _WIN32

MappedFile::~MappedFile() { UnmapViewOfFile(data_); }
size_t MappedFile::page_size() { return 4096; }
void MappedFile::map_if_cached(const char*, size_t) {}
// Unlocking pages that are not locked removes them from the working set.
void MappedFile::release(const char* data, size_t size) { VirtualUnlock(LPVOID(data), size); }

#else

MappedFile::~MappedFile() { munmap(const_cast<char*>(data_), size_); }

size_t MappedFile::page_size() { return size_t(sysconf(_SC_PAGESIZE)); }

void MappedFile::map_if_cached([[maybe_unused]] const char* data, [[maybe_unused]] size_t size) {
#ifdef MADV_POPULATE_READ
    const Pages pages(data, size);
    if (pages.size == 0) return;
    // Read-ahead caches the edges of a range along with its neighbours; the middle tells more.
    char* middle = pages.start + pages.size / page_size() / 2 * page_size();
    unsigned char cached = 0;
    if (mincore(middle, 1, &cached) == 0 && (cached & 1)) {
        madvise(pages.start, pages.size, MADV_POPULATE_READ);
    }
#endif
}

void MappedFile::release(const char* data, size_t size) {
    const Pages pages(data, size);
    madvise(pages.start, pages.size, MADV_DONTNEED);
}

#endif

}  // namespace qn
