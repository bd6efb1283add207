"""TensorFlow's protobuf messages, in a private pool so that they never clash with its own.

Fields that are not listed are kept as unknown fields. Numbers from 50001 on are tffs's, and
TensorFlow ignores them.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tffs import errors
from tffs.ops import Bytes

# Each field is "[repeated] type name number".
_SCHEMA = {
    "Version": "int32 producer 1; int32 min_consumer 2; repeated int32 bad_consumers 3",
    "BundleHeader": """int32 num_shards 1; int32 endianness 2; Version version 3;
        bytes save_id 50001; bytes metadata 50002""",
    # What is left of a BundleEntryProto after the fields that csrc/loops.c handles.
    "EntryExtras": """int64 chunk_size 50001; bytes running_crcs 50002; bytes digest 50003;
        string file_version 50004""",
    "Shape": "repeated Dim dim 2; bool unknown_rank 3",
    "Dim": "int64 size 1",
    "V1Header": "V1Meta meta 1",
    "V1Meta": "repeated V1Tensor tensor 1; Version versions 2",
    "V1Tensor": "bytes name 1; Shape shape 2; int32 type 3; repeated bytes slice 4",
    "V1Strings": "repeated bytes string_val 8",
    "VariantData": "string type_name 1",
    "CheckpointState": """string model_checkpoint_path 1;
        repeated string all_model_checkpoint_paths 2;
        repeated double all_model_checkpoint_timestamps 3; double last_preserved_timestamp 4""",
    "ObjectGraph": "repeated Node nodes 1",
    "Node": """repeated Child children 1; repeated Attribute attributes 2;
        repeated SlotVariable slot_variables 3; RegisteredSaver registered_saver 4;
        BoolValue has_checkpoint_values 5; string python_type 50001""",
    "Child": "int32 node_id 1; string local_name 2",
    "Attribute": """string name 1; string full_name 2; string checkpoint_key 3;
        bool is_own_name 50001""",
    "SlotVariable": """int32 original_variable_node_id 1; string slot_name 2;
        int32 slot_variable_node_id 3""",
    "RegisteredSaver": "string name 1; string object_name 2",
    "BoolValue": "bool value 1",
}


def _build_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="tffs.proto", package="tffs", syntax="proto3")
    for message_name, declarations in _SCHEMA.items():
        definition = file.message_type.add(name=message_name)
        for declaration in declarations.split(";"):
            *label, kind, name, number = declaration.split()
            field = definition.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if label == ["repeated"] else field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".tffs.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"tffs.{name}"] for name in _SCHEMA}


_CLASSES = _build_classes()


def new(message_name: str, /, **fields: Any) -> Any:
    return _CLASSES[message_name](**fields)


def parse(message_name: str, data: Bytes) -> Any:
    try:
        return _CLASSES[message_name].FromString(bytes(data))
    except (message.DecodeError, UnicodeDecodeError) as error:
        raise errors.DataLossError(f"a {message_name} record is malformed") from error


def check_version(version: Any) -> None:
    """Applies TensorFlow's rule. Both formats are at version 1."""
    if version.producer < 0 or version.min_consumer > 1 or 1 in version.bad_consumers:
        raise errors.UnimplementedError(
            f"format version {version.producer} needs a reader other than version 1; upgrade tffs"
        )
