//! Writes programs that no exporter would.

use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, WIPOffset};
use pteron_graph::Result;
use pteron_pte::Program;

type Table = WIPOffset<TableFinishedWIPOffset>;

enum Field<'a> {
    Byte(u8),
    Int(i32),
    Long(i64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Ints(&'a [i32]),
    Longs(&'a [i64]),
    Table(Table),
    Tables(&'a [Table]),
}

pub(crate) const F32: u8 = 6;
pub(crate) const I64: u8 = 4;
pub(crate) const BOOL: u8 = 11;

/// A program with one method. A value is its position.
#[derive(Default)]
pub(crate) struct Writer {
    file: FlatBufferBuilder<'static>,
    pub(crate) values: Vec<Table>,
    pub(crate) instructions: Vec<Table>,
    pub(crate) inputs: Vec<i32>,
    /// How many more times the method is listed.
    pub(crate) copies: usize,
    operators: Vec<String>,
    delegates: Vec<Table>,
    top: i32,
}

impl Writer {
    fn table(&mut self, fields: &[(u16, Field<'_>)]) -> Table {
        let file = &mut self.file;
        let child = |(_, field): &(u16, Field<'_>)| match *field {
            Field::Text(text) => Some(file.create_string(text).as_union_value()),
            Field::Bytes(items) => Some(file.create_vector(items).as_union_value()),
            Field::Ints(items) => Some(file.create_vector(items).as_union_value()),
            Field::Longs(items) => Some(file.create_vector(items).as_union_value()),
            Field::Tables(items) => Some(file.create_vector(items).as_union_value()),
            Field::Table(table) => Some(table.as_union_value()),
            _ => None,
        };
        let children: Vec<_> = fields.iter().map(child).collect();

        let start = file.start_table();
        for ((number, field), child) in fields.iter().zip(children) {
            let slot = 4 + 2 * number;
            match *field {
                Field::Byte(x) => file.push_slot_always(slot, x),
                Field::Int(x) => file.push_slot_always(slot, x),
                Field::Long(x) => file.push_slot_always(slot, x),
                _ => file.push_slot_always(slot, child.unwrap()),
            }
        }
        file.end_table(start)
    }

    fn union(&mut self, tag: u8, fields: &[(u16, Field<'_>)]) -> Table {
        let inner = self.table(fields);
        self.table(&[(0, Field::Byte(tag)), (1, Field::Table(inner))])
    }

    fn value(&mut self, tag: u8, fields: &[(u16, Field<'_>)]) -> i32 {
        let value = self.union(tag, fields);
        self.values.push(value);
        self.values.len() as i32 - 1
    }

    pub(crate) fn int(&mut self, value: i64) -> i32 {
        self.value(2, &[(0, Field::Long(value))])
    }

    pub(crate) fn bool(&mut self, value: bool) -> i32 {
        self.value(3, &[(0, Field::Byte(value.into()))])
    }

    pub(crate) fn ints(&mut self, values: &[i64]) -> i32 {
        let items: Vec<_> = values.iter().map(|&x| self.int(x).into()).collect();
        self.value(7, &[(0, Field::Longs(&items))])
    }

    pub(crate) fn tensor_at(
        &mut self,
        offset: i32,
        dtype: u8,
        sizes: &[i32],
        dynamic: bool,
    ) -> i32 {
        let allocation = self.table(&[(0, Field::Int(1)), (1, Field::Int(offset))]);
        let order: Vec<_> = (0..sizes.len() as u8).collect();
        let fields = [
            (0, Field::Byte(dtype)),
            (2, Field::Ints(sizes)),
            (3, Field::Bytes(&order)),
            (6, Field::Table(allocation)),
            (8, Field::Byte(dynamic.into())),
        ];
        self.value(5, &fields)
    }

    /// A static tensor, with 4 KiB of its own.
    pub(crate) fn tensor(&mut self, dtype: u8, sizes: &[i32]) -> i32 {
        self.top += 4096;
        self.tensor_at(self.top, dtype, sizes, false)
    }

    pub(crate) fn input(&mut self, dtype: u8, sizes: &[i32]) -> i32 {
        let x = self.tensor(dtype, sizes);
        self.inputs.push(x);
        x
    }

    fn instruction(&mut self, tag: u8, first: usize, second: Field<'_>) {
        let instruction = self.union(tag, &[(0, Field::Int(first as i32)), (1, second)]);
        self.instructions.push(instruction);
    }

    pub(crate) fn call(&mut self, operator: &str, args: &[i32]) {
        if !self.operators.iter().any(|name| name == operator) {
            self.operators.push(operator.into());
        }
        let position = self.operators.iter().position(|name| name == operator);
        self.instruction(1, position.unwrap(), Field::Ints(args));
    }

    pub(crate) fn delegate(&mut self, backend: &str, args: &[i32]) {
        let delegate = self.table(&[(0, Field::Text(backend))]);
        self.delegates.push(delegate);
        self.instruction(2, self.delegates.len() - 1, Field::Ints(args));
    }

    pub(crate) fn move_to(&mut self, from: i32, to: i32) {
        self.instruction(3, from as usize, Field::Int(to));
    }

    pub(crate) fn jump_unless(&mut self, condition: i32, target: usize) {
        self.instruction(4, condition as usize, Field::Int(target as i32));
    }

    /// Emits a cond as an exporter does.
    pub(crate) fn cond(
        &mut self,
        condition: i32,
        a: impl FnOnce(&mut Self),
        b: impl FnOnce(&mut Self),
    ) {
        let (never, first) = (self.bool(false), self.instructions.len());
        self.jump_unless(never, 0);
        a(self);
        let second = self.instructions.len();
        self.jump_unless(never, 0);
        b(self);

        let end = self.instructions.len();
        for (at, condition, target) in [(first, condition, second + 1), (second, never, end)] {
            self.jump_unless(condition, target);
            self.instructions.swap_remove(at);
        }
    }

    /// Emits a loop whose counter goes up by `step`.
    pub(crate) fn repeat(&mut self, trips: i64, step: i64, body: impl FnOnce(&mut Self)) {
        let [counter, trips, step] = [0, trips, step].map(|x| self.int(x));
        let (done, start) = (self.bool(false), self.instructions.len());
        body(self);
        self.call("executorch_prim::add.Scalar", &[counter, step, counter]);
        self.call("executorch_prim::eq.Scalar", &[counter, trips, done]);
        self.jump_unless(done, start);
        self.call("executorch_prim::sub.Scalar", &[counter, trips, counter]);
    }

    pub(crate) fn finish(mut self, outputs: &[i32]) -> Result<Program> {
        let names = std::mem::take(&mut self.operators);
        let operator = |name: &String| self.table(&[(0, Field::Text(name))]);
        let operators: Vec<_> = names.iter().map(operator).collect();
        let [values, instructions, delegates] = [
            &mut self.values,
            &mut self.instructions,
            &mut self.delegates,
        ]
        .map(std::mem::take);

        let chain = self.table(&[(2, Field::Tables(&instructions))]);
        let method = self.table(&[
            (0, Field::Text("forward")),
            (2, Field::Tables(&values)),
            (3, Field::Ints(&self.inputs.clone())),
            (4, Field::Ints(outputs)),
            (5, Field::Tables(&[chain])),
            (6, Field::Tables(&operators)),
            (7, Field::Tables(&delegates)),
        ]);
        let root = self.table(&[(1, Field::Tables(&vec![method; 1 + self.copies]))]);
        self.file.finish(root, Some("ET12"));
        Program::parse(self.file.finished_data().to_vec().into(), &[])
    }
}
