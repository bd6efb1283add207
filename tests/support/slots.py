"""What each built-in plugin must offer. The conformance suite fails if one of these is lost."""

READING = frozenset({"new_random_access_file", "read", "stat", "stat_open_file"})
WRITING = READING | {
    *("new_writable_file", "new_appendable_file", "append", "tell", "close"),
    *("create_dir", "delete_dir", "delete_file", "get_children"),
}
RAM = WRITING | {
    *("atomic_rename", "implicit_directories", "link_file", "lock_dir", "rename_file"),
    "new_read_only_memory_region_from_file",
}
LOCAL = WRITING | {
    *(
        "atomic_rename",
        "file_to_replace",
        "delete_recursively",
        "link_file",
        "lock_dir",
        "rename_file",
    ),
    *("get_access", "new_upload", "new_upload_with_access", "sync", "sync_dir", "sync_file"),
    *("identify_open_file", "map_open_file", "new_read_only_memory_region_from_file"),
    *("capabilities_at", "is_link", "open_raw", "read_spans", "scan_dir"),
}
OBJECT_STORE = WRITING | {
    *("atomic_write", "implicit_directories", "remote", "versions"),
    *("copy_file", "delete_recursively", "new_upload", "put_if_version", "scan_dir"),
    *("capabilities_at", "delete_if_version", "new_upload_if_version", "open_file"),
    *("append_cost", "content_key", "uploaded_content_key", "digest_matches", "stat_entries"),
}
HTTP = READING | {"remote", "pin_name"}
HUB = HTTP | {"get_children", "scan_dir", "versions"}
FSSPEC = WRITING | {"flush", "scan_dir"}
