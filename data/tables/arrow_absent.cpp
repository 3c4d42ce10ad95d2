// Stands in for the files that need Apache Arrow, in a build without it.
#include <fulmen/data/tables/table_builder.h>
#include <fulmen/data/tables/table_writer.h>

namespace fulmen::detail {
namespace {

[[noreturn]] void refuse_without_arrow(const std::filesystem::path& path) {
  throw InputError(path.string() +
                   ": this fulmen was built without Apache Arrow, which TableData and the other "
                   "readers of CSV and Parquet need. Install Arrow with Parquet, and build with "
                   "-DFULMEN_TABLES=ON; ./dev does both.");
}

}  // namespace

void read_csv(const MappedFile& /*file*/, TableBuilder& builder) {
  refuse_without_arrow(builder.table().path);
}

void read_parquet(TableBuilder& builder) { refuse_without_arrow(builder.table().path); }

std::unique_ptr<TableWriter> parquet_writer(const std::filesystem::path& path) {
  refuse_without_arrow(path);
}

}  // namespace fulmen::detail
