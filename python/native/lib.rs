//! `ferry._native`: converts between Python's objects and the C ABI's arrays. Through cffi, an item would cost several
//! times what the library spends on it. It never calls the library.

use std::ptr::with_exposed_provenance;
use std::slice::from_raw_parts;

use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList, PyMapping, PyMemoryView, PyString, PyTuple};

/// `ferry_span`.
#[repr(C)]
struct Span {
    address: usize,
    len: u64,
    memory: u32,
    reserved: u32,
}

/// `ferry_item`.
#[repr(C)]
struct Item {
    key: usize,
    key_len: usize,
    spans: usize,
    span_count: usize,
}

/// `ferry_entry`.
#[repr(C)]
struct Entry {
    name: *const u8,
    name_len: usize,
    data: *const u8,
    data_len: usize,
    size: u64,
    modified_ms: i64,
    kind: u32,
    reserved: u32,
}

const ENTRY_FOLDER: u32 = 2;
const ENTRY_DELETED: u32 = 3;

/// An array for the C ABI, and the objects that it points into.
#[pyclass(frozen)]
#[derive(Default)]
struct Array {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    count: usize,
    items: Vec<Item>,
    spans: Vec<Span>,
    keys: Vec<PyBackedStr>,
    /// Each also keeps a bytearray from moving, and an mmap from closing.
    views: Vec<PyUntypedBuffer>,
}

type Object<'py> = Bound<'py, PyAny>;

impl Array {
    fn add_key(&mut self, key: &Object, span_count: usize) -> PyResult<()> {
        let key = key.cast::<PyString>().map_err(|_| PyTypeError::new_err("each key must be a str"))?;
        let key = self.keys.push_mut(PyBackedStr::try_from(key.clone())?);
        self.items.push(Item { key: key.as_ptr().addr(), key_len: key.len(), spans: 0, span_count });
        Ok(())
    }

    /// Gives the number of its spans.
    fn add_buffer(&mut self, buffer: &Object, is_written: bool, describe: &Object) -> PyResult<usize> {
        // A `Span` is a tuple too.
        let is_list = buffer.is_instance_of::<PyList>()
            || (buffer.is_instance_of::<PyTuple>() && !buffer.hasattr(intern!(buffer.py(), "is_cuda"))?);
        let before = self.spans.len();
        match is_list {
            true => buffer.try_iter()?.try_for_each(|piece| self.add_piece(&piece?, is_written, describe))?,
            false => self.add_piece(buffer, is_written, describe)?,
        }
        Ok(self.spans.len() - before)
    }

    /// `describe` gives a `Span` for all but plain host memory, or raises.
    fn add_piece(&mut self, piece: &Object, is_written: bool, describe: &Object) -> PyResult<()> {
        let is_host = piece.is_exact_instance_of::<PyByteArray>()
            || piece.is_exact_instance_of::<PyBytes>()
            || piece.is_exact_instance_of::<PyMemoryView>()
            || piece.get_type().fully_qualified_name()? == "numpy.ndarray";
        // Its owner may release a memoryview, but not one that has lent its buffer.
        let own = piece.is_exact_instance_of::<PyMemoryView>().then(|| PyMemoryView::from(piece)).transpose()?;
        let piece = own.as_ref().map_or(piece, Bound::as_any);
        let is_plain = |view: &PyUntypedBuffer| {
            view.is_c_contiguous() && !(is_written && view.readonly()) && !view.format().to_bytes().contains(&b'O')
        };
        let (address, len, is_cuda) = match is_host.then(|| PyUntypedBuffer::get(piece).ok()).flatten().filter(is_plain)
        {
            Some(view) => {
                let view = self.views.push_mut(view);
                (view.buf_ptr().addr(), view.len_bytes() as u64, false)
            }
            None => {
                let (address, len, is_cuda): (_, _, Object) = describe.call1((piece,))?.extract()?;
                (address, len, is_cuda.is_truthy()?)
            }
        };
        self.spans.push(Span { address, len, memory: u32::from(is_cuda), reserved: 0 });
        Ok(())
    }

    fn into_items(mut self) -> Self {
        let mut next = self.spans.as_ptr();
        for item in &mut self.items {
            (item.spans, next) = (next.addr(), next.wrapping_add(item.span_count));
        }
        Self { address: self.items.as_ptr().addr(), count: self.items.len(), ..self }
    }
}

#[pymodule]
mod _native {
    use super::*;

    /// Of `ferry_item`, with no spans.
    #[pyfunction]
    fn keys(keys: &Object) -> PyResult<Array> {
        if keys.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err("pass a list of keys, not one key"));
        }
        let mut array = Array::default();
        keys.try_iter()?.try_for_each(|key| array.add_key(&key?, 0))?;
        Ok(array.into_items())
    }

    /// Of `ferry_item`, from a mapping of keys to buffers or from pairs of those.
    #[pyfunction]
    fn items(items: &Object, is_written: bool, describe: &Object) -> PyResult<Array> {
        let mut array = Array::default();
        let mut add = |key: &Object, buffer: &Object| {
            let span_count = array.add_buffer(buffer, is_written, describe)?;
            array.add_key(key, span_count)
        };
        if let Ok(dict) = items.cast_exact::<PyDict>() {
            // Another thread may change it while `describe` runs.
            dict.copy()?.iter().try_for_each(|(key, buffer)| add(&key, &buffer))?;
            return Ok(array.into_items());
        }
        let pairs = items.cast::<PyMapping>().map_or(Ok(items.clone()), |mapping| mapping.items().map(Bound::into_any));
        for pair in pairs?.try_iter()? {
            let pair = pair?;
            if pair.is_instance_of::<PyString>() {
                let advice = "pass a buffer for each key, as in {key: buffer}; fetch() reads without buffers";
                return Err(PyTypeError::new_err(advice));
            }
            let (key, buffer): (Object, Object) = pair.py().get_type::<PyTuple>().call1((pair,))?.extract()?;
            add(&key, &buffer)?;
        }
        Ok(array.into_items())
    }

    /// Of `ferry_span`.
    #[pyfunction]
    fn spans(buffer: &Object, is_written: bool, describe: &Object) -> PyResult<Array> {
        let mut array = Array::default();
        let count = array.add_buffer(buffer, is_written, describe)?;
        Ok(Array { address: array.spans.as_ptr().addr(), count, ..array })
    }

    /// A named tuple of type `kind` for each `ferry_entry` of an array, which must be neither empty nor released.
    #[pyfunction]
    fn entries<'py>(address: usize, count: usize, kind: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        let (py, new_tuple) = (kind.py(), kind.py().get_type::<PyTuple>().getattr("__new__")?);
        // SAFETY: the caller holds the request, which owns the array and all that it points at.
        let bytes = |start, len| PyBytes::new(py, unsafe { from_raw_parts(start, len) });
        // SAFETY: as above.
        let rows = unsafe { from_raw_parts(with_exposed_provenance::<Entry>(address), count) };
        let convert = |row: &Entry| {
            let name = PyString::from_encoded_object(&bytes(row.name, row.name_len), None, Some(c"surrogateescape"))?;
            let (is_folder, is_deleted) = (row.kind == ENTRY_FOLDER, row.kind == ENTRY_DELETED);
            let fields = (name, bytes(row.data, row.data_len), row.size, row.modified_ms, is_folder, is_deleted);
            new_tuple.call1((kind, fields))
        };
        rows.iter().map(convert).collect()
    }

    /// The bytes of a `uint32_t[]`.
    #[pyfunction]
    fn integers<'py>(values: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let numbers: Vec<u32> = match PyBuffer::<i64>::get(values) {
            // PyO3 takes either byte order for its own.
            Ok(view) if view.dimensions() == 1 && [c"l", c"q"].contains(&view.format()) => {
                let narrowed: Result<_, _> = view.to_vec(values.py())?.into_iter().map(u32::try_from).collect();
                narrowed.map_err(|error| PyOverflowError::new_err(error.to_string()))?
            }
            _ => {
                let listed = values.getattr_opt("tolist")?.map(|tolist| tolist.call0()).transpose()?;
                listed.as_ref().unwrap_or(values).try_iter()?.map(|value| value?.extract()).collect::<PyResult<_>>()?
            }
        };
        Ok(PyBytes::new(values.py(), Vec::from_iter(numbers.into_iter().map(u32::to_ne_bytes)).as_flattened()))
    }

    /// As `zlib.crc32`, which is over ten times slower. The bytes must not change meanwhile.
    #[pyfunction]
    fn crc32(buffer: &Object) -> PyResult<u32> {
        let view = PyUntypedBuffer::get(buffer)?;
        if !view.is_c_contiguous() || view.buf_ptr().is_null() {
            return Err(PyValueError::new_err("the buffer is not contiguous"));
        }
        // SAFETY: the view keeps these bytes valid.
        let bytes = unsafe { from_raw_parts(view.buf_ptr().cast::<u8>(), view.len_bytes()) };
        Ok(buffer.py().detach(|| crc_fast::crc32_iso_hdlc(bytes)))
    }
}
