//! The columns and the length of a table, from the headers of its Arrow IPC stream.

use polars_arrow_format::ipc::planus::ReadAsRoot;
use polars_arrow_format::ipc::{FieldRef, MessageHeaderRef, MessageRef, Precision, TypeRef};

/// A column's name and type.
pub type Column<'a> = (&'a str, String);

/// Up to `most` columns, and the number of rows. `None` if the stream is damaged.
pub fn read(mut stream: &[u8], most: usize) -> Option<(Vec<Column<'_>>, u64)> {
    let (mut columns, mut rows) = (None, 0u64);
    // Each message of a stream is a marker, the length of its header, the header and a body.
    while let Some((len, rest)) = stream.strip_prefix(&[0xff; 4])?.split_first_chunk()
        && *len != [0; 4]
    {
        let (header, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        let message = MessageRef::read_as_root(header).ok()?;
        match message.header().ok()?? {
            MessageHeaderRef::Schema(schema) => {
                let fields = schema.fields().ok()?.into_iter().flatten().take(most);
                columns = fields.map(|field| column(field.ok()?)).collect();
            }
            MessageHeaderRef::RecordBatch(batch) => {
                rows = rows.checked_add(batch.length().ok()?.try_into().ok()?)?;
            }
            _ => {}
        }
        stream = rest.get(message.body_length().ok()?.try_into().ok()?..)?;
    }
    Some((columns?, rows))
}

fn column(field: FieldRef<'_>) -> Option<Column<'_>> {
    let is_dictionary = field.dictionary().ok()?.is_some();
    let kind = field.type_().ok().flatten().and_then(type_name).unwrap_or("unknown".into());
    let kind = if is_dictionary { format!("dictionary of {kind}") } else { kind };
    Some((field.name().ok()?.unwrap_or_default(), kind))
}

fn type_name(kind: TypeRef<'_>) -> Option<String> {
    use TypeRef::*;
    let name = match kind {
        Int(int) => {
            let sign = if int.is_signed().ok()? { "" } else { "u" };
            return Some(format!("{sign}int{}", int.bit_width().ok()?));
        }
        FloatingPoint(float) => match float.precision().ok()? {
            Precision::Half => "float16",
            Precision::Single => "float32",
            Precision::Double => "float64",
        },
        Null(_) => "null",
        Bool(_) => "bool",
        Utf8(_) | LargeUtf8(_) | Utf8View(_) => "string",
        Binary(_) | LargeBinary(_) | BinaryView(_) | FixedSizeBinary(_) => "binary",
        Decimal(_) => "decimal",
        Date(_) => "date",
        Time(_) => "time",
        Timestamp(_) => "timestamp",
        Interval(_) => "interval",
        Duration(_) => "duration",
        List(_) | LargeList(_) | FixedSizeList(_) | ListView(_) | LargeListView(_) => "list",
        Struct(_) => "struct",
        Union(_) => "union",
        Map(_) => "map",
        RunEndEncoded(_) => "run-end encoded",
    };
    Some(name.into())
}
