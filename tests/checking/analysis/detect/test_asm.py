from kbuild.checking.analysis.detect import asm


def test_a_template_its_operands_and_the_way_back_to_the_text():
    code = r'x.asm("no"); __asm__ volatile("a\n" "mov %0;" : "=r"(f(x, ")")) : "l"(p), "0"(y));'
    (statement,) = asm.find(code)
    assert asm.template(statement.literals) == "a\nmov %0;"
    assert code[statement.literals_at + asm.offset_in_literals(statement.literals, 2) :].startswith("mov")
    operands = asm.operands(code, statement)
    assert operands == [("r", 'f(x, ")")', True), ("l", "p", False), ("0", "y", False)]
    assert asm.widths(operands) == {"%0": "32", "%1": "64", "%2": "32"}
