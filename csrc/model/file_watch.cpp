#include "model/file_watch.h"

namespace qn {

FileWatch::Watched::Watched(const MappedFile& watched)
    : file(watched), modified(file.first_stamp().modified), changed(file.first_stamp().changed) {}

FileWatch::FileWatch(const std::set<const MappedFile*>& files, const Fingerprinter& fingerprinter)
    : fingerprinter_(fingerprinter) {
    for (const MappedFile* file : files) files_.emplace_back(*file);
}

void FileWatch::check() const {
    for (const Watched& watched : files_) {
        if (!spoilt_ && !is_intact(watched)) spoilt_ = &watched.file;
    }
    if (const MappedFile* file = spoilt_) throw file->changed_error();
}

bool FileWatch::is_intact(const Watched& watched) const {
    const std::optional<FileStamp> now = watched.file.stamp();
    if (!now || now->size != watched.file.size()) return false;
    const bool same_time = now->modified == watched.modified;
    if (same_time && now->changed == watched.changed) return true;
    // `touch` sets both times at once, and a write only one.
    if (!same_time && now->modified != now->accessed) return false;
    // That leaves a new name, link or mode, and `cp -p` from a file of the same size and time.
    if (!fingerprinter_.still_holds()) return false;
    watched.modified = now->modified;
    watched.changed = now->changed;
    return true;
}

}  // namespace qn
