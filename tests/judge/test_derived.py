"""Findings in a backward pass, told in the numbering of the joined result."""

import ulpine
from tests.support.backends import faulty, scaled
from tests.support.graphs import model, normal


def test_the_links_of_a_backward_finding_lead_to_its_culprit():
    text = "g (float[4,6] x) => (float[4,3] y) { m = MatMul(x, w)\n t = Tanh(m)\n n = Neg(t)\n y = Neg(n) }"
    backend = faulty(lambda node, _: node.op == "MatMul" and node.label != "m", scaled)
    (result,) = ulpine.check(model(text, w=normal(6, 3)), backend, gradients=True).results
    assert result.findings
    for finding in result.findings:
        culprit = finding.places[0]
        assert result.nodes[culprit.index].place == culprit
        assert culprit.index in {index for link in finding.links for index in link}
